"""Rewriting with `Infilling`, in `predict` and `eval`."""

import json
import shutil

import numpy as np
import pytest

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.attributes.infilling_editor import InfillingEditor
from ipu_t5.cli import main
from ipu_t5.inference.prediction import Prediction
from tests.attributes.conftest import MARKS, splits

SOURCE = "the red cat sleeps here ."
IN_BLUE = {"the blue cat sleeps here .", "the grey cat sleeps here ."}
IN_GREEN = "the green cat sleeps here ."


@pytest.mark.host
def test_only_the_telling_word_changes(trained):
    cold, leafy, warm = trained.predict([SOURCE] * 3, attribute=["cold", "leafy", "warm"])
    assert cold in IN_BLUE
    assert (leafy, warm) == (IN_GREEN, SOURCE)


def test_what_the_vocabulary_lacks_survives_outside_the_gaps(trained):
    assert trained.predict(["the red cat  sleeps here \u2603"], attribute="leafy") == [
        "the green cat  sleeps here \u2603"
    ]


def test_a_loaded_model_rewrites(trained, command, tmp_path):
    model = ipu_t5.load(trained.model_dir)
    assert [model.predict(SOURCE, attribute="leafy"), *model.stream(SOURCE, attribute="leafy")] == [IN_GREEN] * 2
    (tmp_path / "in.csv").write_text(f"text\n{SOURCE}\n")
    printed = command("predict", "--model", trained.model_dir, "--input_file", "in.csv", "--attribute", "leafy")
    assert printed == f"text,prediction\n{SOURCE},{IN_GREEN}\n"


def test_no_strength_copies(trained):
    assert trained.predict([SOURCE + "  \n"], attribute=np.array(["leafy"]), strength=0) == [SOURCE + "  \n"]


def test_fills_that_cant_end_are_reported(trained, capsys):
    assert trained.predict([SOURCE], attribute="leafy", max_length=1) == [SOURCE]
    assert "No gap was filled within max_length" in capsys.readouterr().err


def test_each_sentence_of_a_short_text_is_rewritten(trained, monkeypatch):
    monkeypatch.setattr(
        InfillingEditor, "edit", lambda self, requests: [[Prediction(f"[{text}]", 0.0)] for text, _ in requests]
    )
    assert trained.predict(["Red! Dr. No", "red ! cat"], attribute="cold") == ["[Red!][ Dr. No]", "[red ! cat]"]


def test_a_long_text_is_rewritten_whole(trained):
    assert trained.predict(["\n".join([SOURCE] * 12)], attribute="leafy") == ["\n".join([IN_GREEN] * 12)]
    (unbroken,) = trained.predict([" ".join(["the red cat runs here"] * 40)], attribute="leafy")
    assert unbroken.count("cat") > 30 and "green" in unbroken


def test_beams_and_samples(trained):
    (best,) = trained.predict([SOURCE], attribute="cold", beam_size=6, n_best=2, return_scores=True)
    assert {prediction.text for prediction in best} == IN_BLUE
    assert best[0].score >= best[1].score
    first, again = (trained.predict([SOURCE] * 4, attribute="cold", temperature=1.0, seed=1) for _ in range(2))
    assert first == again
    assert set(first) <= IN_BLUE


def test_cae_t5s_lines_and_blank_ones_on_the_command_line(trained, tmp_path, capsys):
    (tmp_path / "in.txt").write_text(f"{SOURCE}|dst_attribute:2\n\n{IN_GREEN}\n{SOURCE}|dst_attribute:leafy\n")
    command = ["predict", "--model_dir", str(trained.model_dir), "--input_file", str(tmp_path / "in.txt")]
    assert main([*command, "--attribute", "leafy", "--strength", "1.5"]) == 0
    assert capsys.readouterr().out.split("\n") == [IN_GREEN, "", IN_GREEN, IN_GREEN, ""]


def test_an_export_rewrites_in_a_new_process_without_seqio(trained, tmp_path, run_python):
    trained.export(tmp_path / "shared")
    script = f"""
import sys, ipu_t5
print(ipu_t5.Model("nowhere", "shared").predict([{SOURCE!r}], attribute="leafy")[0])
assert "seqio" not in sys.modules and "sklearn" not in sys.modules
"""
    assert run_python("-c", script).stdout.strip() == IN_GREEN


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (SOURCE, {"attribute": "colt"}, r"\['warm', 'cold', 'leafy'\].*Did you mean 'cold'"),
        (f"{SOURCE}|dst_attribute:3", {}, r"no attribute '3'"),
        (SOURCE, {}, "text 1 asks for none"),
        (SOURCE, {"attribute": ["cold", "warm"]}, "1 texts and 2 attributes"),
        (SOURCE, {"attribute": "cold", "strength": -1}, "strength"),
    ],
)
def test_bad_requests_are_refused(trained, text, options, message):
    with pytest.raises(UserError, match=message):
        trained.predict([text], **options)


def test_a_plain_model_takes_no_attribute(make_model):
    with pytest.raises(UserError, match="wasn't trained to rewrite"):
        make_model().predict([SOURCE], attribute="cold")


def test_damaged_and_newer_files_are_named(trained, tmp_path):
    folder = tmp_path / "shared"
    trained.export(folder)
    shutil.copytree(folder, tmp_path / "newer")
    (tmp_path / "newer" / "attributes.json").write_text(json.dumps({"format_version": 2}))
    (folder / "attribute_lexicon.safetensors").write_bytes(b"cut short")
    for name, message in (("shared", "damaged"), ("newer", "Upgrade")):
        with pytest.raises(UserError, match=message):
            ipu_t5.Model(tmp_path / "nowhere", tmp_path / name).predict([SOURCE], attribute="cold")


def test_eval_scores_all_six_directions_and_writes_them_side_by_side(trained):
    (result,) = trained.eval(ipu_t5.add_attribute_task("three", splits(MARKS)))
    directions = [f"{origin}_to_{target}" for origin in MARKS for target in MARKS if origin != target]
    assert [result[f"{direction}/accuracy"] for direction in directions] == [100] * 6
    assert (result["accuracy"], result["copy_accuracy"], result["judge_held_out_accuracy"]) == (100, 0, 100)
    header, *rows = (trained.model_dir / "validation_eval" / "three_150_rewrites.tsv").read_text().splitlines()
    assert header.split("\t") == ["origin", "target", "source", "rewrite", "judged", "clause_error"]
    assert len(rows) == 36
