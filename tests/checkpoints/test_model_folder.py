"""An export replaces only what ipu_t5 wrote, and appears whole or not at all."""

import json
import resource
import shutil
from pathlib import Path

import pytest
import transformers

import ipu_t5
from ipu_t5 import UserError
from tests import tiny
from tests.conftest import ROOT


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_refused(model, folder, name):
    before = contents(folder)
    with pytest.raises(UserError, match=f"didn't write.*{name}.*overwrite"):
        model.export(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "name", ["config.json", "pytorch_model.bin", "tokenizer.json", "added_tokens.json", "adapter_config.json"]
)
def test_anothers_file_is_replaced_or_deleted_only_with_overwrite(make_model, tmp_path, name):
    (folder := tmp_path / "project").mkdir()
    (folder / name).write_text('{"my": "settings"}')
    (folder / "notes.txt").write_text("mine")
    assert_refused(make_model(), folder, name)
    make_model().export(folder, overwrite=True)
    assert b'"my"' not in contents(folder).get(name, b"") and contents(folder)["notes.txt"] == b"mine"


def test_a_trainers_checkpoint_is_never_overwritten(make_model, tmp_path):
    (folder := tmp_path / "checkpoint-5").mkdir()
    (folder / "trainer_state.json").write_text("{}")
    with pytest.raises(UserError, match="is a run or a checkpoint"):
        make_model().export(folder, overwrite=True)


def test_an_export_is_replaced_until_it_is_edited_or_saved_over(make_model, tmp_path):
    model, folder = make_model(), tmp_path / "out"
    first = contents(model.export(folder))
    assert contents(make_model("other", tiny.T5_1_1).export(folder)) != first == contents(model.export(folder))
    with (folder / "generation_config.json").open("a") as file:
        file.write("\n")
    assert_refused(model, folder, "generation_config.json")
    model.export(folder, overwrite=True)
    transformers.T5ForConditionalGeneration(transformers.T5Config(**tiny.SIZES)).save_pretrained(folder)
    assert_refused(model, folder, "model.safetensors")


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_the_releases_export_is_replaced_unless_it_has_been_changed(make_model, tmp_path, kind):
    def copy(name):
        return shutil.copytree(ROOT / "tests" / "release" / "exports" / kind, tmp_path / name)

    model = make_model()
    assert contents(model.export(copy("out"))).keys() == contents(model.export(tmp_path / "new")).keys()
    (copy("without its card") / "README.md").unlink()
    model.export(tmp_path / "without its card")
    (copy("added to") / "pytorch_model.bin").write_text("my weights")
    assert_refused(model, tmp_path / "added to", "pytorch_model.bin")
    config = copy("saved over") / {"model": "config.json", "adapter": "adapter_config.json"}[kind]
    config.write_text(json.dumps({**json.loads(config.read_text()), "transformers_version": "5.0.0"}))
    assert_refused(model, tmp_path / "saved over", "safetensors")


def test_no_edited_card_is_replaced(make_model, tmp_path):
    for name in ("README.md", "README.generated.md"):
        folder = Path(make_model().export(tmp_path / "out"))
        (folder / name).write_text("Mine.")
    cards = contents(make_model().export(folder, overwrite=True))
    assert (
        cards["README.md"] == cards["README.generated.md"] == b"Mine." and b"## Use" in cards["README.generated.2.md"]
    )


def test_an_export_that_is_cut_short_can_not_be_loaded_and_the_next_replaces_it(make_model, tmp_path, monkeypatch):
    folder, replace = Path(make_model().export(tmp_path / "out")), Path.replace

    def cut_short(path, target):
        if Path(target).name == "tokenizer.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", cut_short)
        make_model(seed=1).export(folder)
    with pytest.raises(UserError, match="holds no model"):
        make_model("reader", folder).predict(["red"])
    assert contents(make_model(seed=2).export(folder)) == contents(make_model(seed=2).export(tmp_path / "new" / "out"))


def test_a_full_disk_is_named_and_leaves_every_output_as_it_was(make_model, task, tmp_path):
    model, out = make_model(), tmp_path / "out"
    model.train(task, 2)
    jobs = [
        lambda: model.export(out / "model"),
        lambda: model.predict(["red"] * 400, out / "texts", max_length=1, return_scores=True),
        lambda: model.score(["red"] * 400, ["cat"] * 400, scores_file=out / "pairs"),
        lambda: model.plot(out / "plot.png"),
        lambda: ipu_t5.write_report(model.model_dir, out / "report.html"),
    ]
    for job in jobs:
        job()
    before = {path: path.is_file() and path.read_bytes() for path in out.rglob("*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        for job in [*jobs, lambda: model.export(out / "new")]:
            with pytest.raises(UserError, match=f"Can't save .* in {out}.*too large.*GB free"):
                job()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.is_file() and path.read_bytes() for path in out.rglob("*")} == before


def test_an_output_never_replaces_the_calls_input_or_another_file_beside_it(make_model, tmp_path):
    for name in ("out-0", "dev.targets"):
        (tmp_path / name).write_text("red\n")
    with pytest.raises(UserError, match="out-0 is an input"):
        make_model().predict(tmp_path / "out-0", tmp_path / "out")
    with pytest.raises(UserError, match=r"dev\.targets is an input"):
        make_model().score(["cat"], tmp_path / "dev.targets", scores_file=tmp_path / "dev")
    (tmp_path / "out-0.jsonl").write_text('{"text": "mine"}\n')
    make_model().predict(["red"], tmp_path / "out", max_length=1)
    assert (tmp_path / "out-0.jsonl").read_text() == '{"text": "mine"}\n'
