"""The command at the top of an operative config repeats the whole run, bit for bit, or refuses."""

import shlex
import shutil

import gin
import pytest
import torch
from safetensors.torch import load_file

import ipu_t5
from ipu_t5 import UserError, Validation
from ipu_t5.schedules import LinearDecay
from tests import tiny

DECAY = [0.01, LinearDecay(0.9)]


class StopAt(ipu_t5.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run, record):
        if run.step == self.step:
            run.stop("the test says so")


@pytest.fixture(autouse=True)
def tasks(tmp_path):
    for seed, name in enumerate(["first", "second"]):
        (tmp_path / f"{name}.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in tiny.pairs(30, seed)), encoding="utf-8")
    ipu_t5.add_task("first", {"train": tmp_path / "first.tsv"}, validation_size=8)
    ipu_t5.add_task("second", {"train": tmp_path / "second.tsv"})


@pytest.fixture
def repeat(command, tmp_path, monkeypatch):
    """Runs the command that the run's operative config offers, in the run's folder."""

    def run(*flags, status=0):
        monkeypatch.chdir(tmp_path / "run")
        offered = (tmp_path / "run" / "operative_config.gin").read_text().splitlines()[0].partition("ipu-t5 ")[2]
        return command(*shlex.split(offered.replace("<a new folder>", "../again")), *flags, status=status)

    return run


def assert_same_weights(tmp_path, step):
    weights = (load_file(tmp_path / name / f"model.ckpt-{step}" / "model.safetensors") for name in ("run", "again"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def gin_files(tmp_path):
    return sorted(path.name for path in (tmp_path / "run").glob("*.gin*"))


def test_each_kind_of_stage_is_repeated(make_model, repeat, tmp_path):
    make_model(validation=Validation(), callbacks=[StopAt(1)]).train("first", 9)
    make_model().train("first", 2, split="validation")
    make_model(validation=None).train("second", 3)
    make_model(batch_size=2, learning_rate_schedule=DECAY).train("second", 5)
    make_model(batch_size=2).train("second", 7)
    assert len(gin_files(tmp_path)) == 5
    repeat()
    assert_same_weights(tmp_path, 7)


def test_a_plain_resume_is_no_stage(make_model, command, repeat, tmp_path, said):
    make_model(callbacks=[StopAt(1)]).train("first", 2)
    command("train", "--model_dir=run", "--steps=3", "--gin_param=Model.keep_checkpoint_max = 1", "--validate_every=2")
    gin.clear_config()
    make_model().train("first", 4)
    assert gin_files(tmp_path) == ["operative_config.gin"] and "kept as" not in said()
    repeat()
    assert_same_weights(tmp_path, 4)


def test_a_finetuned_run_is_repeated_through_a_stage_that_train_added(make_model, command, repeat, tmp_path):
    make_model("base").train("first", 2)
    make_model(callbacks=[StopAt(3)]).finetune("first", 5, tmp_path / "base")
    command("train", "--model_dir=run", "--steps=5", "--learning_rate=0.1")
    command("train", "--model_dir=run", "--steps=6")
    repeat()
    assert_same_weights(tmp_path, 6)


def test_a_last_stage_alone_is_refused_and_the_stages_can_be_made_by_hand(make_model, repeat, tmp_path):
    make_model().train("first", 1)
    make_model().train("second", 2)
    assert "operative_config.stage-1.gin up to step 1" in repeat("--batch_size=3", status=2)
    gin.clear_config()
    ipu_t5.parse_gin("operative_config.gin")
    with pytest.raises(UserError, match="lacks the earlier ones"):
        ipu_t5.Model(tmp_path / "again").train()
    assert not (tmp_path / "again").exists()
    for name in ("operative_config.stage-1.gin", "operative_config.gin"):
        gin.clear_config()
        ipu_t5.parse_gin(name)
        ipu_t5.Model(tmp_path / "again").train()
    assert_same_weights(tmp_path, 2)


def test_a_schedule_that_was_cut_short_is_refused(make_model, repeat):
    make_model(learning_rate_schedule=DECAY, callbacks=[StopAt(1)]).train("first", 3)
    make_model().train("first", 4)
    assert "stage 1 ended at step 1, with a schedule that was planned for 3" in repeat(status=2)


def test_data_that_changed_under_its_name_is_refused(make_model, repeat, tmp_path):
    make_model().train("second", 1)
    (tmp_path / "second.tsv").write_text("red\tcat\n")
    make_model().train("second", 2)
    assert "the data of stage 1 was changed" in repeat(status=2)


def test_a_run_without_its_record_of_stages_goes_by_its_gin_file_or_refuses(make_model, repeat, tmp_path):
    make_model().train("first", 1)
    (tmp_path / "run" / ".stages.json").unlink()
    make_model().train("second", 2)
    repeat()
    assert_same_weights(tmp_path, 2)
    (tmp_path / "run" / ".stages.json").write_text("{")
    gin.clear_config()
    make_model().train("first", 3)
    shutil.rmtree(tmp_path / "again")
    assert "the settings of its first 2 steps are lost" in repeat(status=2)


def test_an_edited_operative_config_is_used_and_kept(make_model, command, repeat, tmp_path, said):
    make_model().train("first", 1)
    path = tmp_path / "run" / "operative_config.gin"
    edited = path.read_text().replace("steps = 1\n", "steps = 2  # Mine.\n").replace("batch_size = 4", "batch_size = 2")
    path.write_text(edited)
    command("train", "--model_dir=run")
    assert path.with_name("operative_config.gin.1.bak").read_text() == edited and "has been edited" in said()
    repeat()
    assert_same_weights(tmp_path, 2)


def test_another_file_of_that_name_is_left_alone(make_model, command, tmp_path):
    path = tmp_path / "run" / "operative_config.gin"
    path.parent.mkdir()
    path.write_text("my_function.size = 3\n")
    make_model().train("first", 1)
    command("train", "--model_dir=run", "--steps=2")
    assert path.read_text() == "my_function.size = 3\n"
    assert gin_files(tmp_path) == ["ipu_t5_operative_config.gin", "operative_config.gin"]
