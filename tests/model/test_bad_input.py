"""Each mistake gets a short message with its cause and remedy, and changes nothing on disk."""

import dataclasses

import pytest

import ipu_t5
from ipu_t5 import Model, TorchEstimator, UserError
from ipu_t5.checkpoints.run_lock import LOCK_FILE
from tests import seqio_tasks, tiny

WIDER = dataclasses.replace(tiny.T5_1_0, d_model=64)


@pytest.fixture
def refused(tmp_path):
    def files():
        """Older releases of filelock touch its empty file."""
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.name != LOCK_FILE}

    def check(action, message):
        before = files()
        with pytest.raises(UserError, match=message) as caught:
            action()
        assert len(str(caught.value).replace(str(tmp_path), "")) < 450
        assert files() == before

    return check


def test_tasks_and_splits(make_model, task, refused):
    model = make_model()
    refused(lambda: model.train("glue_mrcp", 1), "No Task or Mixture is named 'glue_mrcp'. Did you mean 'glue_mrpc'")
    refused(lambda: model.eval(task, split="valid"), r"no split 'valid'. Use one of \['train', 'validation'\]")
    ipu_t5.add_task("empty", {"train": [], "validation": []})
    seqio_tasks.mixture("half_empty", [(task, 1000), ("empty", 1)])
    refused(lambda: model.train("half_empty", 1), "The 'train' split of 'empty' has no examples")
    refused(lambda: model.eval("empty"), "The 'validation' split of 'empty' has no examples")


def test_a_broken_row_is_found_before_training_even_in_another_split(make_model, tmp_path, refused):
    (tmp_path / "dev.tsv").write_text("red\tcat\nblue\tdog\ngreen bird\n")

    def add_and_train():
        ipu_t5.add_task("broken", {"train": tiny.pairs(4), "validation": tmp_path / "dev.tsv"})
        make_model().train("broken", 1)

    refused(add_and_train, r"dev\.tsv, line 3")


def test_a_plain_tasks_missing_file_or_other_vocabulary(make_model, tmp_path, pieces, refused):
    source = seqio_tasks.from_file(tmp_path / "absent.tsv")
    seqio_tasks.register("absent", source, seqio_tasks.t5_style(pieces), before=[seqio_tasks.split_at_tab])
    refused(lambda: make_model().train("absent", 1), r"Can't read the 'train' split of 'absent'.*absent\.tsv")
    other = seqio_tasks.t5_style(tiny.write_pieces(tmp_path / "other.model", tiny.WORDS[::-1]))
    seqio_tasks.register("foreign", seqio_tasks.from_generator(tiny.pairs(4)), other)
    refused(lambda: make_model().train("foreign", 1), "another vocabulary")
    refused(lambda: make_model().eval("foreign"), "another vocabulary")


def test_missing_checkpoints(make_model, task, tmp_path, refused, monkeypatch):
    make_model("runs/mrpc").train(task, 1)
    monkeypatch.chdir(tmp_path)
    mistyped, new = Model("runs/mrcp"), make_model("new")
    for action in (lambda: mistyped.eval(task), lambda: mistyped.predict(["a"]), mistyped.export):
        refused(action, "runs/mrcp has no checkpoint. Did you mean 'mrpc'")
    refused(lambda: mistyped.score(["a"], ["b"]), "has no checkpoint")
    refused(
        lambda: new.train(task, 1, "runs/mrpc/model.ckpt-11"), "doesn't exist. Did you mean 'runs/mrpc/model.ckpt-1'"
    )
    refused(lambda: new.finetune(task, 1, "runs/mrcp"), "Did you mean 'runs/mrpc'")
    refused(lambda: new.finetune(task, 1, "runs/mrpc", 7), r"no checkpoint at step 7. Use one of \[0, 1\]")
    refused(lambda: new.finetune(task, 1, "runs"), "holds no model")
    refused(lambda: new.predict(["a"], checkpoint_steps=5), "no checkpoint 5")
    refused(lambda: Model("runs/mrpc").export(checkpoint_step=7), "no checkpoint at step 7")
    refused(lambda: Model("runs/mrpc").eval(task, "latest"), "checkpoint_steps can't be 'latest'")
    refused(lambda: Model("runs/mrpc").export("runs/mrpc/model.ckpt-0"), "is a run or a checkpoint")
    refused(lambda: Model("runs/mrpc/model.ckpt-1").train(task, 1), "Pass it as model_spec")
    refused(lambda: make_model("runs/mrpc/model.ckpt-1").predict(["a"]), "Pass it as model_spec")


def test_another_model_size(make_model, task, refused):
    small = make_model()
    small.train(task, 1)
    refused(lambda: make_model(model_spec=WIDER).train(task, 2), "another size.*d_model 32 against 64")
    refused(lambda: make_model("new", WIDER).finetune(task, 1, small.model_dir), "another size")
    refused(lambda: make_model("new", WIDER).train(task, 1, small.model_dir), "another size")
    narrow = dataclasses.replace(tiny.T5_1_0, vocab_size=64)
    refused(lambda: make_model("new", narrow).train(task, 1), "doesn't fit the model's 64 embeddings")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a positive whole number, not 0"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"batch_size": ("tokens_per_batch", 20)}, "multiple of the longest sequence length, 16"),
        ({"batch_size": ("token_per_batch", 32)}, "Did you mean 'tokens_per_batch'"),
        ({"sequence_length": -1}, "sequence_length must be a positive"),
        ({"sequence_length": {"inputs": 8, "targets": 0}}, r"sequence_length\['targets'\] must be a positive"),
        ({"sequence_length": {"input": 8, "targets": 8}}, "needs both 'inputs' and 'targets'"),
        ({"dropout_rate": 1}, "dropout_rate must be"),
        ({"optimizer": "adam_w"}, "Did you mean 'adamw'"),
        ({"variable_filter": "("}, "must be a regular expression"),
        ({"variable_filter": "block_000"}, "matches no parameter"),
        ({"keep_checkpoint_max": 0}, "keep_checkpoint_max must be"),
        ({"estimator": "cpu"}, "estimator must be"),
        ({"pack": "False"}, "pack must be True or False"),
        ({"vocabulary": __file__}, "isn't a SentencePiece model"),
        ({"model_spec": 7}, "model_spec must be"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_settings(make_model, task, refused, settings, message):
    refused(lambda: make_model(**settings).train(task, 1), message)


def test_inference_arguments(make_model, task, tmp_path, refused):
    model = make_model()
    (tmp_path / "file").touch()
    refused(lambda: model.predict("translate this text"), "put it in a list")
    refused(lambda: model.predict(["a", None]), "isn't text")
    refused(lambda: model.predict(["a"], tmp_path / "file" / "out"), "is a file")
    refused(lambda: model.score(["a"]), "both inputs and targets")
    refused(lambda: model.score(["a"], ["b"], task), "both inputs and targets")
    refused(lambda: model.score(["a", "b"], ["c", "d", "e"]), "Can't pair 2 inputs with 3 targets")
    refused(lambda: TorchEstimator("cuda:99"), "There is no device 'cuda:99'")
    refused(lambda: Model("ftp://host/run"), "is a URL")


def test_training_to_a_step_already_reached_says_why_nothing_ran(make_model, task, capsys):
    model = make_model()
    model.train(task, 2)
    assert model.train(task, 1) == []
    assert "is at step 2, and this call trains up to step 1" in capsys.readouterr().err
