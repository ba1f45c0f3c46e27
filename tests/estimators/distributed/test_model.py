"""An unchanged script on several processes: training, checkpoints, inference, and poprun's instances."""

import dataclasses
import os
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5.checkpoints.weights import read_tensors
from ipu_t5.cli import main
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators import distributed_predictor
from tests import tiny
from tests.estimators.distributed.cases import model, spread_over
from tests.estimators.distributed.launch import launch, needs_new_torch, results
from tests.estimators.ipu.stand_in import popdist

pytestmark = [pytest.mark.slow, needs_new_torch]

TEXTS = [source for source, _ in tiny.pairs(11, seed=2)]


@dataclasses.dataclass(frozen=True)
class LearnsItsOwnOutput(ipu_t5.Objective):
    def prepare(self, batch, predictor):
        example = batch.examples[0]
        ((best,),) = predictor.generate([Prompt(example.inputs)], SearchConfig(max_length=3))
        weights = np.full(len(best.tokens), -best.score, np.float32)  # So that a stale network shows in the loss.
        row = [dataclasses.replace(example, targets=np.array(best.tokens), weights=weights)]
        return dataclasses.replace(batch, rows=[*batch.rows, row])


def train(model, task, steps):
    return [{**record, "seconds": None} for record in model.train(task, steps)]


def cycle(folder, name, estimator):
    """Repairing the vocabulary loads whole weights, which must not be the ones that decode."""
    ipu_t5.add_task("odd", {"train": [*tiny.pairs(9), ("ж", "red")]})
    settings = {"objective": LearnsItsOwnOutput(), "text_policy": ipu_t5.TextPolicy(repair_vocabulary=True)}
    return train(model(folder, name, estimator, **settings), "odd", 2)


def transfer(folder, name, make_estimator):
    texts = {"calm": TEXTS[:6], "loud": TEXTS[6:]}
    task = ipu_t5.add_attribute_task("tones", {"train": texts}, validation_size=1)
    recipe = ipu_t5.Cycle(control_codes={"calm": "red", "loud": "blue"}, cut_cross_attention=True)
    history = []
    for objective in (recipe, ipu_t5.Infilling()):
        run = model(folder, f"{name} {type(objective).__name__}", make_estimator(), objective=objective)
        history += train(run, task, 2)
    return history, run.eval(task, max_length=3)


def use(model, out):
    return {
        "predict": model.predict(["", *TEXTS], out / "predictions", temperature=1.0, max_length=5),
        "few": model.predict(TEXTS[:1], beam_size=2, max_length=5),
        "score": model.score(TEXTS, TEXTS[::-1], scores_file=out / "scores")[0],
        "eval": model.eval("words", None, out, max_length=5, timeout=0),
        "export": bool(model.export(out / "export")),
    }


def on_four(folder):
    writes = []

    def watch(event, arguments):
        is_write = event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & os.O_WRONLY)
        if is_write and str(arguments[0]).startswith((str(folder / "spread"), str(folder / "out"))):
            writes.append(arguments[0])

    sys.addaudithook(watch)
    distributed_predictor._ITEMS_PER_ROUND = 2
    run = model(folder, "spread", spread_over(shards=2, stages=2), group_by_attribute=True)
    found = {"history": train(run, "moods", 3), **use(run, folder / "out")}
    found["transfer"] = transfer(folder, "transfer", lambda: spread_over(shards=2, stages=2))
    return {**found, "cycle": cycle(folder, "cycle", spread_over(shards=4)), "writes": len(writes)}


def check_differences_are_refused(folder):
    rank = int(os.environ["RANK"])
    for subject, name, settings in [
        ("the seed", "unmade", {"seed": rank}),
        ("the learning rate", "unmade", {"learning_rate_schedule": 0.1 + rank}),
        ("whether the first checkpoint exists.*shared disk", f"disk {rank}", {}),
    ]:
        with pytest.raises(ipu_t5.UserError, match=f"disagree on {subject}"):
            model(folder, name, None, **settings).train("words", 1)


def on_two(folder):
    """The command line, with nothing but the run's own record."""
    check_differences_are_refused(folder)
    model(folder, "spread", None)
    assert main(["train", "--model_dir", str(folder / "spread"), "--steps", "5"]) == 0
    assert main(["predict", "--model_dir", str(folder / "spread"), "--input_file", str(folder / "texts")]) == 0


def under_poprun(folder):
    popdist.install(replicas=4, ipus_per_replica=2)
    os.environ.update(OMPI_COMM_WORLD_RANK=os.environ.pop("RANK"), POPDIST_NUM_TOTAL_REPLICAS="4")
    with pytest.raises(ipu_t5.UserError, match="poprun gives 4 replicas of 2 IPUs"):
        model(folder, "pod", ipu_t5.IPUEstimator(ipu_t5.IPUConfig(replication_factor=2)), optimizer="sgd").plan()
    estimator = ipu_t5.IPUEstimator(ipu_t5.IPUConfig(device_iterations=2))
    run = model(folder, "pod", estimator, optimizer=ipu_t5.SGD(momentum=0.9), batch_size=7)
    return train(run, "words", 2) + train(run, "words", 4), run.score(TEXTS, TEXTS)[0]


def assert_same_history(found, expected):
    assert found == [{**record, "loss": pytest.approx(record["loss"], rel=1e-4)} for record in expected]


def assert_same_tensors(found, expected):
    torch.testing.assert_close(read_tensors(found), read_tensors(expected), rtol=1e-3, atol=1e-5)


def test_the_number_of_processes_changes_nothing(tmp_path, pieces):
    """One test, so that the processes are launched once."""
    shutil.copy(pieces, tmp_path / "pieces")
    (tmp_path / "texts").write_text("red cat\n")
    imports = ["seqio", "torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo"]
    four, two, pod = launch(tmp_path, (on_four, 4), (on_two, 2), (under_poprun, 2), imports=imports)
    cpu = ipu_t5.TorchEstimator("cpu", "float32")

    alone = model(tmp_path, "alone", cpu, group_by_attribute=True)
    history, used = train(alone, "moods", 3), use(alone, tmp_path / "expected")
    cycled = cycle(tmp_path, "own cycle", cpu)
    transferred, judged = transfer(tmp_path, "own transfer", lambda: cpu)
    for found in results(four):
        assert_same_history(found["transfer"][0], transferred)
        assert found["transfer"][1] == judged
        assert_same_history(found["history"], history)
        assert_same_history(found["cycle"], cycled)
        assert {key: found[key] for key in used} == {**used, "score": pytest.approx(used["score"], rel=1e-4)}
    for name in ("predictions-3", "scores.targets", "words_3_predictions"):
        assert (tmp_path / "out" / name).read_text() == (tmp_path / "expected" / name).read_text()
    assert [bool(found["writes"]) for found in results(four)] == [True, False, False, False]
    assert "2 shards x 2 stages" in four[0].output and [rank.output for rank in four[1:]] == [""] * 3

    # Saved on four, and resumed on two and then on one.
    results(two)
    assert "2 replicas, since a replica needs" in two[0].output and two[1].output == ""
    train(model(tmp_path, "spread", cpu, group_by_attribute=True), "moods", 6)
    train(alone, "moods", 6)
    for file in ("model.ckpt-3/optimizer", "model.ckpt-6/optimizer", "model.ckpt-6/model"):
        assert_same_tensors(*(tmp_path / name / f"{file}.safetensors" for name in ("spread", "alone")))
    loaded = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "spread" / "model.ckpt-3").state_dict()
    expected = read_tensors(tmp_path / "alone" / "model.ckpt-3" / "model.safetensors")
    torch.testing.assert_close({name: loaded[name] for name in expected}, expected, rtol=1e-3, atol=1e-5)

    alone = model(tmp_path, "no pod", cpu, optimizer=ipu_t5.SGD(momentum=0.9), batch_size=7)
    history = train(alone, "words", 4)
    for found, scores in results(pod):
        assert_same_history(found, history)
        assert scores == pytest.approx(alone.score(TEXTS, TEXTS)[0], rel=1e-2)
    assert_same_tensors(*(tmp_path / name / "model.ckpt-4/model.safetensors" for name in ("pod", "no pod")))
    assert "in 2 poprun instances" in pod[0].output and pod[1].output == ""
