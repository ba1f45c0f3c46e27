"""LoRA's training speed, peak memory and checkpoint size, beside full fine-tuning and PEFT.

    IPU_T5_DATA_DIR=... python benchmarks/lora.py

All get the same batches, in float32. It leaves out seqio, so that TensorFlow doesn't count toward our memory, and
PEFT's batches are padded only to their own longest example. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, Tuple

import contest
import corpora
import peer

PAIRS = {"mrpc": corpora.mrpc, "wmt": corpora.wmt}
RANK, ALPHA, RATE = 8, 32, 3e-4
FULL = "Full, AdamW"
CONTESTANTS = {
    FULL: {"library": "ipu_t5", "optimizer": "adamw", "targets": None},
    "Full, Adafactor": {"library": "ipu_t5", "optimizer": "adafactor", "targets": None},
    "LoRA on q, v": {"library": "ipu_t5", "optimizer": "adamw", "targets": ["q", "v"]},
    "LoRA on all-linear": {"library": "ipu_t5", "optimizer": "adamw", "targets": "all-linear"},
    "PEFT's LoRA on q, v": {"library": "peft", "optimizer": "adamw", "targets": ["q", "v"]},
}

Pairs = Sequence[Tuple[str, str]]
Step = Callable[[int, Pairs], int]  # Trains on a batch, and returns its real tokens.


@contextlib.contextmanager
def ours(model: str, optimizer: str, targets: Any, folder: Path) -> Iterator[Step]:

    import ipu_t5
    from ipu_t5.checkpoints import locate, lora_adapters, weight_sources, weights
    from ipu_t5.core.batch import Batch, Example
    from ipu_t5.core.lengths import BatchShape, feature_lengths
    from ipu_t5.models.lora_adapters import with_lora
    from ipu_t5.optim.optimizers import as_optimizer
    from ipu_t5.training.objective import T5Workload

    def step(number: int, pairs: Pairs) -> int:
        batch = Batch([[Example(*(vocabulary.sequence(vocabulary.encode(text)) for text in pair))] for pair in pairs])
        trainer.run(number, [batch], [RATE])
        return batch.num_tokens

    network, vocabulary = weights.read_network(locate.locate_checkpoint(model).folder), locate.locate_vocabulary(model)
    if targets:
        network = with_lora(network, ipu_t5.LoRA(RANK, ALPHA, targets=targets))
        network.base = lora_adapters.identify_base(network, model)
    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(peer.BATCH_SIZE, feature_lengths(None), pack=False))
    estimator = ipu_t5.TorchEstimator("cpu", "float32")
    with contextlib.closing(estimator.trainer(workload, as_optimizer(optimizer), 0, None)) as trainer:
        yield step
        weight_sources.write_weights(folder, network, max_length=512)
        weights.write_tensors(folder / "optimizer.safetensors", trainer.state().tensors)


@contextlib.contextmanager
def theirs(model: str, optimizer: str, targets: Any, folder: Path) -> Iterator[Step]:
    import peft
    import torch
    import transformers

    def step(number: int, pairs: Pairs) -> int:
        examples = [dict(tokenizer(source, text_target=target)) for source, target in pairs]
        network(**pad(examples)).loss.backward()
        adamw.step()
        adamw.zero_grad()
        return sum(len(example["input_ids"]) + len(example["labels"]) for example in examples)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=RANK, lora_alpha=ALPHA, target_modules=targets)
    network = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(model), config).train()
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)
    adamw = torch.optim.AdamW([parameter for parameter in network.parameters() if parameter.requires_grad], RATE)
    yield step
    network.save_pretrained(folder, save_embedding_layers=False)
    torch.save(adamw.state_dict(), folder / "optimizer.pt")


def batches(data: str, count: int, size: int, seed: int) -> list[Pairs]:
    """Each of similar lengths, as `group_by_length` makes them, and together spread over all the lengths."""
    pairs = random.Random(seed).sample(PAIRS[data](), 50 * size)
    pairs.sort(key=lambda pair: len(pair[0]))
    return [pairs[size * int((index + 0.5) * 50 / count) :][:size] for index in range(count)]


def measure(library: str, data: str, steps: int, batch_size: int, round: int, **settings: Any) -> None:
    timed = batches(data, steps, batch_size, round)
    with tempfile.TemporaryDirectory() as name:
        with {"ipu_t5": ours, "peft": theirs}[library](folder=Path(name), **settings) as step:
            step(0, timed[-1])  # The longest, so that the timed steps find their memory ready.
            began = time.perf_counter()
            tokens = sum(step(number, pairs) for number, pairs in enumerate(timed, 1))
            speed = tokens / (time.perf_counter() - began)
        contest.report(speed=speed, mb=sum(path.stat().st_size for path in Path(name).iterdir()) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=PAIRS, default="mrpc")
    parser.add_argument("--model", default=peer.MODEL, help="a hub name or a Transformers folder")
    parser.add_argument("--batch_size", type=int, default=peer.BATCH_SIZE)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a round, after one untimed")
    arguments = vars(parser.parse_args())
    rounds = arguments.pop("rounds")
    results = contest.take_turns({name: {**own, **arguments} for name, own in CONTESTANTS.items()}, rounds)
    full = contest.median(results[FULL], "speed")
    rows = [
        (
            *(name, contest.spread(found, "speed", ".0f"), f"{contest.median(found, 'speed') / full:.2f}"),
            *(contest.peak(found), f"{contest.median(found, 'mb'):.1f}"),
        )
        for name, found in results.items()
    ]
    contest.print_table((arguments["data"], "Real tokens a second", "Ratio", "Peak GB", "Checkpoint MB"), rows)


if __name__ == "__main__":
    measure(**entry) if (entry := contest.my_entry()) else main()
