"""Training speed and peak memory: ipu_t5 beside Transformers' Seq2SeqTrainer with group_by_length.

    IPU_T5_DATA_DIR=... python benchmarks/train.py

BENCHMARK_MODEL names another model than t5-small. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import tempfile

import contest
import corpora
import peer

WARM_UP_STEPS = 2
PAIRS = {"mrpc": corpora.mrpc, "wmt": corpora.wmt}


def ours(data: str, steps: int, seed: int, folder: str, precision: str) -> list[dict]:
    import ipu_t5

    if data == "wmt":
        ipu_t5.add_task("newstest2013", {"train": corpora.wmt()})
    estimator = ipu_t5.TorchEstimator(precision=precision)
    model = ipu_t5.Model(folder, peer.MODEL, batch_size=peer.BATCH_SIZE, estimator=estimator, seed=seed)
    return model.train({"mrpc": "glue_mrpc", "wmt": "newstest2013"}[data], steps)


def theirs(data: str, steps: int, seed: int, folder: str) -> list[dict]:
    """Its sampler sorts a window of batches by length, longest first, so the first few would be no fair sample."""
    import transformers

    pairs = PAIRS[data]()
    window, timed = min(len(pairs) // (4 * peer.BATCH_SIZE), 50), steps - WARM_UP_STEPS
    batches = [*range(WARM_UP_STEPS), *(int((index + 0.5) * window / timed) for index in range(timed))]
    is_new = "train_sampling_strategy" in transformers.TrainingArguments.__dataclass_fields__
    grouping = {"train_sampling_strategy": "group_by_length"} if is_new else {"group_by_length": True}
    # We make no pass to clip the gradient, so neither does it.
    return peer.train(pairs, steps, folder, batches, seed=seed, max_grad_norm=0.0, **grouping)[2]


def measure(data: str, steps: int, precision: str | None, round: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = (data, WARM_UP_STEPS + steps, round, folder)
        timed = (ours(*arguments, precision) if precision else theirs(*arguments))[WARM_UP_STEPS:]
    contest.report(speed=sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--precision", nargs="+", default=["float32"], help="ours; the peer's is float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help=f"timed steps in a round, after {WARM_UP_STEPS} untimed")
    parser.add_argument("--checkout", help="another checkout of ipu_t5 to run beside this one")
    arguments = parser.parse_args()
    precisions = {**{f"ipu_t5, {name}": name for name in arguments.precision}, "Seq2SeqTrainer": None}
    for data in arguments.data:
        entries = {name: {"data": data, "steps": arguments.steps, "precision": p} for name, p in precisions.items()}
        results = contest.take_turns(contest.with_checkout(entries, arguments.checkout), arguments.rounds)
        base = contest.median(results["Seq2SeqTrainer"], "speed")
        rows = [
            (name, contest.spread(r, "speed", ".0f"), f"{contest.median(r, 'speed') / base:.2f}", contest.peak(r))
            for name, r in results.items()
        ]
        contest.print_table((data, "Real tokens a second", "Ratio", "Peak GB"), rows)


if __name__ == "__main__":
    measure(**entry) if (entry := contest.my_entry()) else main()
