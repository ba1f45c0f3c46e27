"""The ParaDetox Tasks' splits. No assertion may print the real file's text, which is offensive."""

import pytest

from ipu_t5 import UserError
from ipu_t5.tasks.paradetox import NAMES
from ipu_t5.training.open_tasks import open_tasks

HEADER = "toxic\tneutral1\tneutral2\tneutral3\n"
ROWS = [f"darn cat {n} !\tCat {n}.\t{f'A cat {n}.' if n % 2 else ''}\t\n" for n in range(700)]


def opened(name):
    return open_tasks(name, "train").members[0].attribute_splits


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("IPU_T5_DATA_DIR", str(tmp_path))
    (tmp_path / "paradetox").mkdir()
    return lambda lines: (tmp_path / "paradetox" / "paradetox.tsv").write_text("".join(lines))


def numbers(texts):
    return {int("".join(filter(str.isdigit, text))) for text in texts}


def test_the_forms_differ_only_in_what_they_train_on(write):
    write([HEADER, *ROWS])
    unpaired, few, paired = map(opened, NAMES)
    held_out = [unpaired.texts(split)["toxic"] for split in ("validation", "test")]
    parts = [*map(numbers, held_out), *map(numbers, unpaired.texts("train").values())]
    assert all(parts)
    assert sorted(number for part in parts for number in part) == list(range(700))
    assert few.texts("test") == paired.texts("test") == {"toxic": held_out[1]}
    rewrites = [rewrite for _, rewrite in few.pairs()["toxic", "neutral"]]
    assert few.texts("train") == {**unpaired.texts("train"), "neutral": unpaired.texts("train")["neutral"] + rewrites}
    assert unpaired.pairs() == {}
    assert len(few.pairs()["toxic", "neutral"]) == 200
    pairs = paired.pairs()["toxic", "neutral"]
    assert all(len(numbers(pair)) == 1 for pair in pairs)
    assert len(pairs) == sum(1 + number % 2 for number in parts[2] | parts[3])
    for source, rewrites in zip(held_out[1], unpaired.references("test")["toxic", "neutral"]):
        (number,) = numbers([source, *rewrites])
        assert len(rewrites) == 1 + number % 2


def test_the_split_goes_by_content_and_a_shared_text_is_kept_once(write):
    write([HEADER, *ROWS])
    before = {split: opened("paradetox").texts(split) for split in ("train", "test")}
    write([HEADER, *reversed(ROWS)])
    assert {split: opened("paradetox").texts(split) for split in before} == before
    (tested, *_), trained = numbers(before["test"]["toxic"]), before["train"]["toxic"][0]
    write([HEADER, *(row.replace("\t\n", f"\tcat {tested} !\n") if trained in row else row for row in ROWS)])
    assert trained not in opened("paradetox_paired").texts("train")["toxic"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (None, "Found no paradetox/paradetox.tsv"),
        ([HEADER], "too few rows"),
        (["a\tb\n", *ROWS], "columns aren't toxic"),
        ([HEADER, ROWS[0], "darn\n"], "line 3: it isn't a sentence with"),
        ([HEADER, "a\tb\tc\td\te\n"], "line 2: it isn't a sentence with"),
        ([HEADER, '"darn\tcat\t\t\n'], "as it was published"),
    ],
)
def test_a_damaged_file_is_refused(write, lines, message):
    if lines:
        write(lines)
    with pytest.raises(UserError, match=message):
        opened("paradetox").texts("train")


def test_the_published_files_sizes(data_dir):
    source = opened("paradetox")
    assert [len(texts) for split in source.names for texts in source.texts(split).values()] == [5030, 5030, 609, 1175]
