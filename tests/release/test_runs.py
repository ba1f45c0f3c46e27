"""Runs that release 0.1.0 wrote open, give the same answers, and resume. Never write them again: see the README."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest

import ipu_t5
from ipu_t5.config.arguments import NAMES
from ipu_t5.tokenizers.vocabulary import ByteVocabulary
from tests import tiny
from tests.release import kinds

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text(encoding="utf-8"))


def close_to(expected):
    """Leaves room for another processor's rounding."""
    return pytest.approx(expected, rel=1e-4, abs=1e-4)


def far_from(found, other):
    return found != pytest.approx(other, rel=2e-3, abs=2e-3)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def no_global_seed():
    """TensorFlow mixes its global seed into each shuffle. Transformers 4 sets one in any test of `IPUTrainer`."""
    import tensorflow as tf

    tf.random.set_seed(None)


@pytest.fixture
def copy_run(tmp_path, monkeypatch):
    """Copies one run and the data to a new working folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "data", "data")

    def copy(name):
        folder = shutil.copytree(HERE / "runs" / name, Path("runs", name))
        for path in list(folder.rglob("*.gz")):
            path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
            path.unlink()
        return folder

    return copy


@pytest.mark.parametrize("name", kinds.KINDS)
def test_a_run_scores_and_predicts_the_same_and_is_not_rewritten(copy_run, name):
    before = contents(copy_run(name))
    kind = kinds.KINDS[name]
    shutil.rmtree("data")
    model = kinds.open_run(name)
    for step, expected in EXPECTED[name]["checkpoints"].items():
        assert kinds.scores(model, kind, int(step)) == close_to(expected["scores"])
        assert kinds.predictions(model, kind, int(step)) == expected["predictions"]
        loaded = ipu_t5.load(f"runs/{name}", int(step), device="cpu")
        assert loaded.predict(kind.inputs, max_length=8, attribute=kind.attribute) == expected["predictions"]
    assert contents("runs") == before


@pytest.fixture
def released_order(monkeypatch):
    """Reads tables through seqio, as the release did, so that the batches are its own and the steps compare."""
    monkeypatch.setattr("ipu_t5.data.seqio.providers.only_tokenizes", lambda task: False)


@pytest.mark.usefixtures("released_order")
@pytest.mark.parametrize("settings", ["given again", "left out"])
@pytest.mark.parametrize("name", kinds.KINDS)
def test_a_run_resumes_from_its_weights_and_optimizer_state(copy_run, name, settings):
    copy_run(name)
    found = kinds.resume(name, {} if settings == "left out" else kinds.KINDS[name].settings)
    expected = EXPECTED[name]
    assert found["steps"] == list(map(close_to, expected["resumed"]["steps"]))
    assert found["scores"] == close_to(expected["resumed"]["scores"])
    assert far_from(found["scores"], expected["scores_with_fresh_optimizer"])


@pytest.mark.parametrize("name", ["plain", "mixture", "cycle"])
def test_a_run_on_a_table_goes_on_in_the_new_order(copy_run, name, said):
    copy_run(name)
    found, expected = kinds.resume(name, {})["steps"], EXPECTED[name]["resumed"]["steps"]
    for key in ("step", "learning_rate"):
        assert [step[key] for step in found] == close_to([step[key] for step in expected])
    assert not re.search("has changed|Starting|fresh state|don't compare", said())


@pytest.mark.parametrize("history", ["trained since", "evaluated", "neither"])
def test_the_held_out_rows_stay_when_the_file_is_sorted(copy_run, history):
    evaluated = copy_run("plain") / "validation_eval" / "reviews_inputs"
    expected = evaluated.read_text()
    if history == "trained since":
        kinds.resume("plain", {})
    if history != "evaluated":
        evaluated.unlink()
    header, *rows = Path("data/reviews.csv").read_text().splitlines(keepends=True)
    Path("data/reviews.csv").write_text("".join([header, *sorted(rows)]))
    if history == "neither":
        with pytest.raises(ipu_t5.UserError, match="no telling which they were"):
            kinds.open_run("plain").eval(kinds.reviews())
    else:
        assert "also_in_train" not in kinds.open_run("plain").eval(kinds.reviews(), summary_dir="again")[0]
        assert Path("again/reviews_inputs").read_text() == expected


def test_rows_that_a_run_trained_on_are_not_held_out_later(copy_run):
    copy_run("lora")
    with pytest.raises(ipu_t5.UserError, match="has trained on all but 0"):
        kinds.open_run("lora").eval(ipu_t5.Dataset("data/dishes.tsv", validation_size=4))


@pytest.mark.usefixtures("released_order")
def test_the_best_checkpoint_and_the_held_out_rows_are_the_same(copy_run):
    copy_run("plain")
    kind, expected = kinds.KINDS["plain"], EXPECTED["plain"]
    best = expected["eval"]["step"]
    assert best < kind.step
    (result,) = kinds.open_run("plain").eval(kind.task(), "best", "again")
    assert {name: result[name] for name in expected["eval"]} == expected["eval"]
    assert Path("again/reviews_inputs").read_text() == Path("runs/plain/validation_eval/reviews_inputs").read_text()

    kinds.resume("plain", kind.settings)  # Validates again, and prunes all but the latest and the best.
    assert kinds.scores(kinds.open_run("plain"), kind, "best") == close_to(expected["checkpoints"][str(best)]["scores"])


@pytest.mark.parametrize("name", ["plain", "mixture", "lora"])
def test_a_lone_checkpoint_gives_the_settings_that_its_record_would(copy_run, name):
    folder = copy_run(name)
    names = set(NAMES) - {"estimator", "sequence_length", "seed"}
    recorded = {each: getattr(ipu_t5.Model(folder), each) for each in names}
    (folder / "operative_config.gin").unlink()
    assert {each: getattr(ipu_t5.Model(folder), each) for each in recorded} == recorded
    assert all(recorded[each] == value for each, value in kinds.KINDS[name].settings.items() if each in recorded)


def test_a_run_and_its_export_default_to_the_best_checkpoint_and_the_recorded_template(copy_run):
    model = ipu_t5.Model(copy_run("plain"))
    kind, expected = kinds.KINDS["plain"], EXPECTED["plain"]
    best = expected["checkpoints"][str(expected["eval"]["step"])]
    bare = [text.split(": ")[1] for text in kind.inputs]
    for reader in (model, ipu_t5.Model("new", model.export())):
        assert reader.score(bare, kind.targets)[0] == close_to(best["scores"])


def test_the_trainers_checkpoint_scores_and_predicts_the_same_and_is_not_rewritten(copy_run):
    before = contents(copy_run("trainer"))
    expected = EXPECTED["trainer"]
    found = kinds.read_trainer_checkpoint()
    assert found == {"loss": close_to(expected["loss"]), "predictions": expected["predictions"]}
    assert contents("runs") == before


def test_the_trainer_resumes_from_its_weights_and_optimizer_state(copy_run):
    copy_run("trainer")
    found = kinds.resume_trainer()
    assert found == close_to(EXPECTED["trainer"]["resumed"])
    assert far_from(found, EXPECTED["trainer"]["resumed_with_fresh_optimizer"])


@pytest.mark.usefixtures("released_order")
@pytest.mark.parametrize("step", [2, 3], ids=["without checksums", "with checksums"])
def test_a_lone_checkpoint_opens_and_resumes(tmp_path, capsys, step):
    shutil.copytree(HERE / "format_1" / f"model.ckpt-{step}", tmp_path / "run" / f"model.ckpt-{step}")
    expected = json.loads((HERE / "format_1" / "expected.json").read_text())
    settings = {"optimizer": ipu_t5.Adafactor(min_dim_size_to_factor=8), "learning_rate_schedule": 0.1, "pack": True}
    model = tiny.model(tmp_path / "run", ByteVocabulary(), None, sequence_length=64, **settings)
    if step == 2:
        assert model.score(["red cat"], ["red"])[0] == pytest.approx([expected["score"]], rel=1e-5)
    history = model.train(ipu_t5.add_task("words", {"train": tiny.pairs(20)}), 5)
    found = [{key: record[key] for key in ("step", "loss", "tokens")} for record in history]
    assert found == [pytest.approx(record, rel=1e-5) for record in expected["steps"][step - 2 :]]
    assert "fresh state" not in capsys.readouterr().err
