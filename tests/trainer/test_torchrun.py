"""Two processes on the CPU, against one that takes the same total batch."""

import json
import signal
import time

import numpy as np
import pytest
import torch
import transformers

from ipu_t5 import UserError
from tests.estimators.distributed.launch import launch, results
from tests.trainer import tiny_models
from tests.trainer.tiny_models import losses, saved_steps, weights

pytestmark = pytest.mark.slow
BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}


class Unfreezes(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.requires_grad_(True)


def script(kind, folder, micro_batch, checkpoint=None):
    """13 examples in steps of 6, so that in an epoch's last step one process has none."""
    model = tiny_models.model(kind)
    if kind == "bert":
        model.spare = torch.nn.Linear(1, 1)  # It gets no gradient.
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    model.get_input_embeddings().requires_grad_(False)
    trainer = tiny_models.trainer(
        kind,
        folder,
        model=model,
        train_dataset=tiny_models.dataset(kind, 13),
        optimizers=(optimizer, None),
        callbacks=[Unfreezes()],
        compute_metrics=lambda result: {"rows": len(result.predictions)},
        per_device_train_batch_size=micro_batch,
        predict_with_generate=kind == "t5",
        use_cpu=True,
        **BEST,
    )
    trainer.train(checkpoint)
    output = trainer.predict(trainer.eval_dataset)
    trainer.save_model(), trainer.save_state(), trainer.create_model_card()
    trainer.log_metrics("test", output.metrics), trainer.save_metrics("test", output.metrics)
    return losses(trainer), weights(model), output, saved_steps(trainer)


def train_and_resume(folder):
    whole = {kind: script(kind, folder / kind, 1) for kind in ("t5", "bert")}
    return {**whole, "resumed": script("t5", folder / "resumed", 1, folder / "t5/checkpoint-3")}


def make_mistakes(folder):
    trainer = tiny_models.trainer("t5", folder / "t5", use_cpu=True)
    rank, errors = trainer.args.process_index, []
    with trainer.args.main_process_first():
        time.sleep(0 if rank else 0.3)
        was_there = (folder / "cache").exists()
        (folder / "cache").touch()
    own_share = tiny_models.trainer("t5", folder / "shares", train_dataset=tiny_models.dataset("t5")[rank::2])
    for each in (trainer, own_share):
        with pytest.raises(UserError) as error:
            each.train()
        errors.append(str(error.value))
    return was_there, errors


def interrupt_one(folder):
    class Interrupts(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1 and args.process_index:
                signal.raise_signal(signal.SIGTERM)

    trainer = tiny_models.trainer("t5", folder / "interrupted", callbacks=[Interrupts()], use_cpu=True)
    with pytest.raises(SystemExit):
        trainer.train()
    return trainer.state.global_step


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    jobs = [(job, 2) for job in (train_and_resume, make_mistakes, interrupt_one)]
    return (folder, *launch(folder, *jobs, imports=["transformers.trainer_seq2seq"]))


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_two_processes_train_and_predict_as_one(ran, tmp_path, kind):
    expected_losses, expected_weights, expected, steps = script(kind, tmp_path, 2)
    for own_losses, own_weights, output, own_steps in (each[kind] for each in results(ran[1])):
        assert own_losses == pytest.approx(expected_losses, abs=1e-5) and own_steps == steps == [3, 6]
        torch.testing.assert_close(own_weights, expected_weights, atol=1e-5, rtol=0)
        np.testing.assert_allclose(output.predictions, expected.predictions, atol=1e-4)
        assert output.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], abs=1e-5)
    assert json.loads((ran[0] / kind / "test_results.json").read_text())["test_rows"] == 7
    assert "total_train_batch_size: 6" in (ran[0] / kind / "README.md").read_text()


def test_a_resume_is_exact_and_only_the_first_process_prints(ran):
    for each in results(ran[1]):
        assert each["resumed"][0] == each["t5"][0] and torch.equal(each["resumed"][1], each["t5"][1])
    assert [("test metrics" in rank.output, "'loss'" in rank.output) for rank in ran[1]] == [(True,) * 2, (False,) * 2]


def test_every_process_hears_of_a_refusal(ran):
    for rank, (was_there, (occupied, shared_out)) in enumerate(results(ran[2])):
        assert was_there == bool(rank) and "earlier run" in occupied and "whole train_dataset" in shared_out


def test_a_signal_to_one_process_stops_all_and_saves(ran):
    assert results(ran[3]) == [2, 2] and (ran[0] / "interrupted/checkpoint-2").is_dir()
