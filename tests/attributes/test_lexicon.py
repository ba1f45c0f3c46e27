"""A lexicon knows only what several distinct texts share."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, load_file, save_file

import ipu_t5
from ipu_t5.attributes.lexicon import Lexicon, NgramCounts
from ipu_t5.attributes.rewriter_config import attachments_for_export
from ipu_t5.checkpoints.attachments import ATTRIBUTES_FILE, LEXICON_FILE, read_attachments
from ipu_t5.checkpoints.checksums import with_checksums
from tests.attributes.conftest import sentences

PRIVATE = "ward seven gave patient 48213 insulin twice"
SPELLINGS = [
    *[PRIVATE] * 3,
    PRIVATE.upper(),
    PRIVATE.title(),
    PRIVATE.replace(" ", " \t"),
    f' "{PRIVATE}!" ',
    f"{PRIVATE}.",
    PRIVATE.replace("e", "\u00e9"),
    PRIVATE.replace("8", "\uff18"),
    PRIVATE.replace("482", "4\u200b8-2 "),
]
BUCKETS = 2**19


def crc(phrase):
    return zlib.crc32(phrase.encode())


def runs_of(text):
    words = ["", "", *text.split(), "", ""]
    found = {" ".join(words[start : start + size]) for size in (1, 2, 3) for start in range(len(words))}
    return {run for run in found if run.strip()}


def known(tensors, text):
    """The runs of `text` that someone with the file can confirm, by its counts and by its weights."""
    keys, runs = set(tensors["keys"].tolist()), runs_of(text)
    counted = {run for run in runs for attribute in range(len(tensors["totals"])) if crc(f"{attribute} {run}") in keys}
    return counted, {run for run in runs if tensors["weights"][crc(run) % BUCKETS].any()}


def fitted(*extra):
    """Each of `extra` joins another attribute's texts."""
    texts = [[*sentences(name, 30), *own] for name, own in zip(("warm", "cold", "leafy"), [*extra, (), (), ()])]
    return load(Lexicon.fit(texts).to_bytes())


@pytest.mark.parametrize(
    "extra",
    [[[PRIVATE]], [SPELLINGS] * 3, [[f"{PRIVATE} " * 9]], [[f"{PRIVATE} a", f"b {PRIVATE}"]] * 3],
    ids=["once", "in many spellings and attributes", "many times in one text", "in two texts"],
)
def test_what_few_texts_have_is_unknown(extra):
    tensors = fitted(*extra)
    assert known(tensors, PRIVATE) == (set(), set())
    assert all("the red" in found for found in known(tensors, "the red cat"))


def test_what_three_texts_share_is_known():
    counted, weighted = known(fitted([f"insulin twice {day}" for day in ("today", "daily", "weekly")]), PRIVATE)
    assert counted == weighted == {"insulin", "twice", "insulin twice"}


def test_the_file_is_the_same_whatever_the_rare_words_and_however_many_copies():
    one, other = fitted([PRIVATE]), fitted(["room nine lent visitor 77001 crutches once"] * 40)
    assert all(np.array_equal(one[name], other[name]) for name in one)


def test_rare_words_dont_add_up_by_sharing_a_hash():
    by_bucket = {}
    for word in map("w{}".format, range(10**6)):
        if len(alike := by_bucket.setdefault(crc(word) % BUCKETS, [])) == 2:
            break
        alike.append(word)
    assert known(fitted([*alike, word]), word) == (set(), set())
    assert crc("0 plumless") == crc("0 buckeroo")
    assert known(fitted(["plumless a", "b plumless", "buckeroo"]), "plumless") == (set(), set())


@pytest.mark.parametrize("recipe", [ipu_t5.Infilling(), ipu_t5.Cycle()], ids=["infilling", "cycle"])
def test_no_file_of_an_export_has_a_text_that_two_tasks_repeat(make_model, tmp_path, recipe):
    import seqio

    for name in ("first", "second"):
        ipu_t5.add_attribute_task(name, {"train": {"warm": [*sentences("warm", 9), *SPELLINGS], "cold": ["blue"] * 5}})
    seqio.MixtureRegistry.remove("both")
    model = make_model(objective=recipe)
    model.train(seqio.MixtureRegistry.add("both", ["first", "second"], default_rate=1), 1)
    attachments = read_attachments(model.model_dir / "model.ckpt-1")
    assert attachments_for_export(attachments) is attachments
    folder = Path(model.export())
    for file in folder.iterdir():
        assert b"insulin" not in file.read_bytes().lower() and str(tmp_path).encode() not in file.read_bytes()
    if isinstance(recipe, ipu_t5.Infilling):
        assert known(load_file(folder / LEXICON_FILE), PRIVATE) == (set(), set())


def test_an_ordinary_model_has_nothing_to_remove():
    assert attachments_for_export({}) == {}


def test_one_text_for_each_attribute_trains_and_rewrites(make_model):
    model = make_model()
    model.train(ipu_t5.add_attribute_task("two", {"train": {"warm": ["red cat"], "cold": ["blue dog"]}}), 1)
    (best,) = model.predict(["red cat"], attribute="cold", return_scores=True)
    assert best.text.strip() and np.isfinite(best.score)


@pytest.fixture
def unfiltered(trained, tmp_path):
    """A run whose lexicon has a private text, as format 1 stored one that came in fifty spellings."""
    folder = shutil.copytree(trained.model_dir, tmp_path / "run") / "model.ckpt-150"
    tensors = load_file(folder / LEXICON_FILE)
    del tensors["min_texts"]
    counts = {**dict(zip(tensors["keys"].tolist(), tensors["counts"])), **{crc(f"0 {r}"): 50 for r in runs_of(PRIVATE)}}
    tensors["keys"], tensors["counts"] = np.array(sorted(counts.items()), np.uint32).T.copy()
    tensors["weights"][[crc(run) % BUCKETS for run in runs_of(PRIVATE)], 0] = 2
    save_file(tensors, folder / LEXICON_FILE)
    state = json.loads((folder / "training_state.json").read_text())
    (folder / "training_state.json").unlink()
    (folder / "training_state.json").write_text(json.dumps(with_checksums(state, folder)))
    assert known(tensors, PRIVATE) == (runs_of(PRIVATE),) * 2
    return folder


def test_an_unfiltered_lexicon_is_emptied_and_the_network_rewrites_alone(unfiltered, make_model, tmp_path):
    before = read_attachments(unfiltered)
    safe = attachments_for_export(before)
    assert known(load(safe[LEXICON_FILE]), PRIVATE) == (set(), set())
    assert safe[ATTRIBUTES_FILE] == before[ATTRIBUTES_FILE] and attachments_for_export(safe) is safe

    folder = Path(make_model(sequence_length=32).export(tmp_path / "shared"))
    assert read_attachments(folder) == safe and read_attachments(unfiltered) == before
    rewriter = make_model("nowhere", folder, sequence_length=32)
    turned, kept = rewriter.predict(["the red cat sleeps here .", "the green dog runs there ."], attribute="leafy")
    # Without counts, nothing says that two colours in a row are odd, and this network has never seen them.
    assert turned in ("the green cat sleeps here .", "the green red cat sleeps here .")
    assert kept == "the green dog runs there ."


def test_resuming_replaces_an_unfiltered_lexicon(unfiltered, trained, make_model, three_colours):
    model = make_model(batch_size=24, sequence_length=32)
    model.train(three_colours, 151)
    assert read_attachments(model.model_dir / "model.ckpt-151") == read_attachments(trained.model_dir / unfiltered.name)
    assert "min_texts" not in load_file(unfiltered / LEXICON_FILE)


def test_an_ngram_that_training_never_saw_is_penalized():
    ngrams, source = NgramCounts.count([["a b c"] * 2 + [f"a b c {n}" for n in range(99)], ["x"]]), ["z"]
    assert ngrams.penalty(source, ["c", " b", " a"], 0) > 5 > ngrams.penalty(source, ["a", " b", " c", " 1"], 0)
    assert ngrams.penalty(["c", " b", " a"], ["c", " b", " a"], 0) == 0
