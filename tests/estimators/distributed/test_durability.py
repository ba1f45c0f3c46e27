"""Several processes validate, stop and fail together."""

import json
import os
import shutil
import signal

import pytest
import torch

import ipu_t5
from ipu_t5.estimators.distributed.sharding import ShardedParameters
from ipu_t5.models.losses import SummedLoss
from tests.estimators.distributed.cases import model, spread_over
from tests.estimators.distributed.launch import launch, needs_new_torch, results
from tests.runs import steps_in, weights_at

pytestmark = [pytest.mark.slow, needs_new_torch]

LAYOUTS = ("replicas", "shards", "stages")


def validate(folder):
    for layout in LAYOUTS:
        validation = ipu_t5.Validation(every=1, max_length=2)
        watched = model(folder, layout, spread_over(**{layout: 2}), validation=validation, dropout_rate=0.1)
        plain = model(folder, f"plain {layout}", spread_over(**{layout: 2}), dropout_rate=0.1)
        for each in (watched, plain):
            each.train("words", 2)
        torch.testing.assert_close(weights_at(watched, 2), weights_at(plain, 2), atol=0, rtol=0)


def spoil_one_ranks_gradient(folder):
    collect, calls = ShardedParameters.collect_gradients, []

    def spoiling(self):
        collect(self)
        calls.append(None)
        if len(calls) == 2 and os.environ["RANK"] == "1":
            list(self.trained.values())[-1].grad.fill_(torch.inf)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardedParameters, "collect_gradients", spoiling)
        for layout in ("shards", "stages"):  # Replicas have exchanged theirs by then.
            calls.clear()
            run = model(folder, f"spoilt {layout}", spread_over(**{layout: 2}))
            with pytest.raises(ipu_t5.UserError, match=r"gradient at step 2 isn't finite.*saved at step 1"):
                run.train("words", 5)
            assert steps_in(run) == [0, 1]


def spoil_one_ranks_loss(folder):
    forward = SummedLoss.forward
    with pytest.MonkeyPatch.context() as patch:
        if os.environ["RANK"] == "1":
            patch.setattr(SummedLoss, "forward", lambda self, **features: forward(self, **features) + torch.nan)
        with pytest.raises(ipu_t5.UserError, match="loss at step 1 is nan"):
            model(folder, "nan", spread_over(replicas=2)).train("words", 5)


def signal_one_rank(folder):
    def schedule(step):
        if step == 1 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)
        return 0.01

    run = model(folder, "signalled", spread_over(replicas=2), learning_rate_schedule=schedule)
    with pytest.raises(SystemExit, match="143"):
        run.train("words", 5)
    assert steps_in(run) == [0, 2]


def on_two(folder):
    for case in (validate, spoil_one_ranks_gradient, spoil_one_ranks_loss, signal_one_rank):
        case(folder)


def test_two_processes_validate_stop_and_fail_together(tmp_path, pieces):
    shutil.copy(pieces, tmp_path / "pieces")
    imports = ["seqio", "torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo"]
    results(*launch(tmp_path, (on_two, 2), imports=imports))
    for layout in LAYOUTS:
        alone = model(tmp_path, layout, ipu_t5.TorchEstimator("cpu", "float32"))
        scores, targets = alone.score(mixture_or_task_name="words")
        best_metric = json.loads((tmp_path / layout / "model.ckpt-2" / "training_state.json").read_text())["validation"]
        tokens = sum(len(target.split()) + 1 for target in targets)
        assert best_metric["score"] == pytest.approx(-sum(scores) / tokens, rel=1e-4)
