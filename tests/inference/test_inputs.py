"""A model remembers its template and labels, and its outputs reach a file whole."""

import json
from pathlib import Path

import pandas
import pytest

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.inference.prediction import as_lines
from ipu_t5.tokenizers.vocabulary import ByteVocabulary
from tests import tiny

ROWS = [{"text": text, "other": "here", "label": tiny.WORDS[i % 2]} for i, (text, _) in enumerate(tiny.pairs(12))]


def answers(model, source, **options):
    """A score tells any two inputs apart. Their order in a batch changes only its rounding."""
    return [round(each.score, 4) for each in model.predict(source, max_length=2, return_scores=True, **options)]


def trained(make_model, inputs, name="run", steps=1, **settings):
    model = make_model(name, **settings)
    model.train(ipu_t5.add_task("rows", {"train": ROWS}, inputs=inputs, targets="label"), steps)
    return model


def test_every_way_in_gets_the_template_once(make_model, command, tmp_path):
    model = trained(make_model, "bird sings {text}")
    expected, bare = (answers(model, [text, ""], inputs="{0}") for text in ("bird sings red cat", "red cat"))
    assert expected != bare == answers(model, ["red cat", ""], inputs=None)
    Path("lines.txt").write_text("red cat\n \n")
    Path("table.csv").write_text("id,Text\n1,red cat\n2,\n")
    Path("renamed.csv").write_text("id;review\n1;red cat\n2; \n")
    for source, options in [
        (["red cat", ""], {}),
        ([" bird sings red cat", ""], {}),
        ("lines.txt", {}),
        ("table.csv", {}),
        ("renamed.csv", {"inputs": "review"}),
        ([{"text": "red cat", "id": 1}, {"text": None, "id": 2}], {}),
        ([{"text": "bird sings red cat", "id": 1}, {"text": "", "id": 2}], {}),
        (pandas.DataFrame({"alone": ["red cat", None]}), {}),
        (ipu_t5.read_texts("table.csv", "text"), {}),
        (ipu_t5.read_texts("table.csv", "bird sings {text}"), {}),
        (["red cat", ""], {"inputs": "bird sings {text}"}),
    ]:
        assert answers(Model(model.model_dir), source, **options) == expected, source
    assert answers(model, ipu_t5.read_texts(["cat", ""], "red {0}")) == bare  # Another template takes its place.
    with pytest.raises(UserError, match="no column 'text'"):
        model.predict("renamed.csv")

    exported = Model("new", Model("new", model.export()).export("again"))
    assert answers(exported, ["red cat", ""]) == expected
    assert exported.score(["red cat"], ["red"]) == model.score(["bird sings red cat"], ["red"], template=None)
    printed = command("predict", "--model_dir=run", "--input_file=renamed.csv", "--inputs=review", "--separator=;")
    assert printed.splitlines() == model.predict(["bird sings red cat", ""], inputs=None)


def test_a_text_that_could_fill_several_fields_or_templates_is_refused(make_model):
    model = trained(make_model, "bird {text} dog {other}")
    assert answers(model, [{"other": "here", "text": "red"}]) == answers(model, ["bird red dog here"])
    with pytest.raises(UserError, match=r"of the form 'bird \{text\} dog \{other\}', and text 2"):
        model.predict(["bird red dog here", "red"])

    tasks = [ipu_t5.add_task(word, {"train": ROWS}, inputs=f"{word} {{text}}", targets="label") for word in "ab"]
    model.train(ipu_t5.add_mixture("two_templates", tasks), 2)
    fitting = ["a red", "b red", "bird red dog here"]
    assert answers(model, fitting) == answers(model, fitting, inputs=None)
    with pytest.raises(UserError, match=r"'a \{text\}' or 'b \{text\}'"):
        model.predict(["red"])


def test_rows_fill_the_one_of_a_mixtures_templates_that_they_have_the_columns_of(make_model):
    forms = {"one": "bird {text}", "two": "dog {text} runs {other}", "bare": "other"}
    tasks = [ipu_t5.add_task(name, {"train": ROWS}, inputs=form, targets="label") for name, form in forms.items()]
    model = make_model()
    model.train(ipu_t5.add_mixture("three_forms", tasks), 1)
    for row, text in [
        ({"text": "red"}, "bird red"),
        ({"text": "red", "other": "cat"}, "dog red runs cat"),
        ({"other": "cat", "id": 1}, "cat"),
    ]:
        assert answers(model, [row]) == answers(model, [text], inputs=None)


def test_a_position_is_not_taken_to_mean_the_same_column_of_another_table(make_model):
    model = make_model()
    model.train(ipu_t5.add_task("pairs", {"train": tiny.pairs(4)}, inputs="bird {0}", targets=1), 1)
    assert answers(model, ["red"]) == answers(model, ["bird red"], inputs=None)
    with pytest.raises(UserError, match="Set inputs to choose"):
        model.predict([{"id": 1, "text": "red"}])


def test_an_export_has_the_labels_and_no_target_that_few_texts_had(make_model, tmp_path):
    model = make_model()
    rows = [*ROWS, *[{"text": text, "label": "bird sleeps there"} for text in ("cat", "Cat", "cat!", "dog")]]
    model.train(ipu_t5.add_task("rows", {"train": rows}, inputs="text", targets="label"), 1)
    folder = Path(model.export())
    assert json.loads((folder / "inference_config.json").read_text())["labels"] == ["green", "red"]
    held_out = ipu_t5.add_task("held_out", {"validation": [("cat", "red")]})
    Model(tmp_path / "new", folder).eval(held_out, rank_labels=True)
    assert (tmp_path / "new" / "validation_eval" / "held_out_0_outputs").read_text() in ("green", "red")


def test_a_model_from_the_hub_brings_its_template(make_model, tmp_path, model_hub):
    model = trained(make_model, "bird sings {text}")
    model_hub.publish("someone/some-model", model.export())
    assert answers(Model(tmp_path / "new", "someone/some-model"), ["red"]) == answers(model, ["red"])


def test_outputs_with_line_breaks_reach_the_file_whole(make_model, tmp_path):
    text = "a\n\tb"
    model = make_model(vocabulary=ByteVocabulary(), model_spec=tiny.BYTES, learning_rate_schedule=0.05)
    model.train(ipu_t5.add_task("code", {"train": [("x", text)], "validation": [("x", text)]}), 30)
    assert model.predict(["x", ""], tmp_path / "out") == [text, ""]
    assert list(map(json.loads, (tmp_path / "out-30").read_text().splitlines())) == [text, ""]
    model.eval("code")
    assert json.loads((model.model_dir / "validation_eval" / "code_30_outputs.jsonl").read_text()) == text


def test_lines_are_json_only_where_that_is_needed_or_asked_for():
    assert as_lines(["a", '"b"'], None) == ["a", '"b"']
    assert as_lines(["a", "b\u2028c"], None) == ['"a"', '"b\\u2028c"']
    assert as_lines([["a\tb", "c"]], None) == ['["a\\tb", "c"]']
    assert as_lines(["a\nb"], False) == ["a b"]
