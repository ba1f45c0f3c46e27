"""Loading a model or a run never runs code that came with it. Each piece of code here would only create a file."""

import json
import sys
from pathlib import Path

import gin
import pytest
import torch

from ipu_t5 import UserError
from ipu_t5.cli import main
from ipu_t5.compat.mesh.gin_reader import GinReader


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    yield tmp_path / "it ran"
    for name in ("theirs", "theirs.stowaway", "stowaway"):
        sys.modules.pop(name, None)


def write_module(folder, trace):
    (folder / "stowaway.py").write_text(f"open({str(trace)!r}, 'w').close()\n")


def test_a_pickle_runs_nothing(make_model, trace):
    folder = Path(make_model("original").export())
    (folder / "model.safetensors").unlink()
    torch.save({"shared.weight": Touches(trace)}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin"):
        make_model(model_spec=folder).predict(["red"])
    assert not trace.exists()


def test_remote_code_is_neither_run_nor_passed_on(make_model, trace):
    folder = Path(make_model("original").export())
    write_module(folder, trace)
    classes = {"AutoConfig": "stowaway.C", "AutoModelForSeq2SeqLM": "stowaway.M", "AutoTokenizer": ["stowaway.T", None]}
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "auto_map": classes, "trust_remote_code": True}))
    model = make_model(model_spec=folder, vocabulary=None)
    model.predict(["red"], max_length=1)
    exported = Path(model.export())
    assert not trace.exists() and not any(b"stowaway" in path.read_bytes() for path in exported.glob("*.json"))


def test_a_runs_gin_file_imports_nothing_from_the_run_unasked(make_model, task, trace, capsys):
    model = make_model("theirs")
    model.train(task, 1)
    write_module(model.model_dir, trace)
    Path("texts").write_text("red\n")
    Path("other.gin").write_text("import theirs.stowaway\n")
    record = model.model_dir / "operative_config.gin"
    original, predict = record.read_text(), ["predict", "--input_file=texts", "--max_length=1"]
    for line, command, said in [
        ("import theirs.stowaway", ["eval"], "--module_import theirs.stowaway"),
        ("from theirs import stowaway", ["train", "--steps=2"], "code in the run's own folder"),
        ("import theirs.stowaway  #/Model.train.mixture_or_task_name = 1", ["score"], "code in the run's own folder"),
        ("include 'other.gin'", ["eval"], "includes another file"),
        ("from __gin__ import dynamic_registration", ["eval"], "dynamic registration"),
    ]:
        gin.clear_config()
        record.write_text(f"{line}\n{original}")
        assert main([*command, "--model_dir=theirs"]) == 2 and said in capsys.readouterr().err
        assert not trace.exists()

    gin.clear_config()
    record.write_text(f"import theirs.stowaway\n{original}")
    assert main([*predict, "--model_dir=theirs"]) == 0 and not trace.exists()
    assert main(["train", "--steps=2", "--model_dir=theirs", "--module_import=theirs.stowaway"]) == 0 and trace.exists()


def test_meshs_gin_file_is_only_data(tmp_path, trace):
    write_module(tmp_path, trace)
    Path("other.gin").write_text("import stowaway\n")
    Path("operative_config.gin").write_text("import stowaway\ninclude 'other.gin'\nd_model = 8\n")
    for bindings in (GinReader().folder(tmp_path), GinReader().file("operative_config.gin")):
        assert [binding.value for binding in bindings] == [8] and not trace.exists()
    Path("operative_config.gin").write_text("include 'stowaway/configs/run.gin'\n")  # Looking there would import it.
    with pytest.raises(UserError, match="no gin file"):
        GinReader().file("operative_config.gin")
    assert not trace.exists()
