"""Structured output, on random weights. The jsonschema library and `re` judge it."""

import json
import pickle
import random
import re
import sys

import pytest
import torch

import ipu_t5
from ipu_t5 import Decoding, UserError
from ipu_t5.decoding.structured import constraint, grammar
from ipu_t5.tokenizers.spelling import Spelling
from tests import tiny
from tests.conftest import ROOT
from tests.tokenizers import families

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

SEARCHES = [{}, {"beam_size": 3, "n_best": 2}, {"temperature": 1.5, "n_best": 2}, {"temperature": 1.0, "top_p": 0.9}]
TEXTS = ["red cat runs here", 'a "quoted" dog,\nback\\slash: Łódź {1}']
PET = {
    "type": "object",
    "properties": {"cat": {"type": "string", "minLength": 1}, "sings": {"enum": ["here", "there"]}},
    "required": ["cat", "sings"],
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Loads a random model with the tokenizer of a family."""
    loaded = {}

    def load(name):
        if name not in loaded:
            loaded[name] = ipu_t5.load(families.write_model(tmp_path_factory.mktemp(name) / "model", name))
        return loaded[name]

    return load


@pytest.fixture(scope="module")
def run(tmp_path_factory, pieces):
    """A run of one step, whose vocabulary was repaired for JSON."""
    folder = tmp_path_factory.mktemp("json") / "run"
    extra = "abcdefghijklmnopqrstuvwxyz0123456789.-@E+_\\"
    rows = [{"text": text, "json": {"cat": [extra, 1]}} for text, _ in tiny.pairs(8)]
    dataset = ipu_t5.Dataset(rows, inputs="there: {text}", targets="json")
    tiny.model(folder, pieces, sequence_length=None).train(dataset, 1)
    return folder


def random_schema(generator, depth=0):
    leaves = [
        {"type": "string"},
        {"type": "string", "minLength": generator.randint(0, 2), "maxLength": generator.randint(2, 9)},
        {"type": "string", "pattern": generator.choice(["^[a-z]+@[0-9]{2}$", "^(ab)*cd$"])},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": generator.randint(-50, 50), "maximum": generator.randint(50, 999)},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {"type": generator.choice(["boolean", "null", "number", ["integer", "null"]])},
        {"enum": generator.sample(["here", "there", 1, None, [2], 'a"b'], 3)},
    ]
    kind = (
        generator.choice(["object", "object", "array", "anyOf", *["leaf"] * (1 + 3 * depth)]) if depth < 3 else "leaf"
    )
    if kind == "leaf":
        return generator.choice(leaves)
    parts = [random_schema(generator, depth + 1) for _ in range(generator.randint(1, 3))]
    if kind == "anyOf":
        return {"anyOf": parts}
    if kind == "array":
        return {"type": "array", "items": parts[0], "minItems": generator.randint(0, 2)}
    properties = dict(zip(generator.sample(["red", "cat", "dog", "bird_2"], 3), parts))
    required = [key for key in properties if generator.random() < 0.7]
    others = generator.choice([{}, {}, {"additionalProperties": True}])
    return {"type": "object", "properties": properties, "required": required, **others}


def strings_in(value):
    if isinstance(value, (dict, list)):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def outputs_of(model, text, search, **options):
    return model.predict(text, **{"n_best": 1, **search}, **options)


def check_random_schemas(model, seeds):
    complete = 0
    for seed in seeds:
        generator = random.Random(seed)
        schema, text, extractive = random_schema(generator), generator.choice(TEXTS), generator.random() < 0.5
        options = {"json_schema": schema, "extractive": extractive, "max_length": 96, "seed": seed}
        try:
            outputs = outputs_of(model, text, generator.choice(SEARCHES), **options)
        except UserError as error:
            assert str(error).startswith("An output"), seed
            continue
        complete += 1
        for output in outputs:
            jsonschema.validate(json.loads(output), schema)
            for value in strings_in(json.loads(output)) if extractive else ():
                is_fixed = re.fullmatch(r't?here|a"b|[a-z]+@\d\d|(ab)*cd|\d{4}-\d\d-\d\d', value)
                assert is_fixed or value in text, seed
    assert complete >= 0.9 * len(seeds)


def test_random_schemas(run):
    check_random_schemas(ipu_t5.load(run), range(20))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["codet5", "umt5", "pile_t5", "byt5"])
def test_random_schemas_in_each_kind_of_tokenizer(family, name):
    check_random_schemas(family(name), range(100 * len(name), 100 * len(name) + 15))


@pytest.mark.parametrize("name", families.FAMILIES)
def test_choices_and_regexes(family, name):
    model, choices, regex = family(name), ["red", "red cat", "Łódź (1.0)"], r"[a-d]{2,4} (\d/)+x?"
    vocabulary, spelling = model.runner.vocabulary, Spelling(model.runner.vocabulary)
    for text in choices:
        assert b"".join(spelling.tokens[index] for index in vocabulary.encode(text)).decode().lstrip() == text
    for search in SEARCHES[:3]:
        assert set(outputs_of(model, TEXTS[0], search, choices=choices)) <= set(choices)
        assert all(re.fullmatch(regex, x) for x in outputs_of(model, TEXTS[0], search, regex=regex, max_length=12))


def prefers(vocabulary, text):
    """A processor that makes the model write `text`, unless the constraint objects."""
    wanted = vocabulary.sequence(vocabulary.encode(text)).tolist()

    def favour(beams, scores):
        return scores + 1000 * (torch.arange(scores.shape[1]) == wanted[min(beams.shape[1], len(wanted)) - 1])

    return {"logits_processors": [favour]}


@pytest.mark.parametrize("name", ["codet5", "umt5", "byt5"])
def test_a_valid_output_is_left_as_it_is(family, name, caplog):
    model, value = family(name), {"cat": TEXTS[1][2:-2], "sings": "there"}
    for text in (json.dumps(value, ensure_ascii=False), json.dumps(value, ensure_ascii=False, separators=",:")):
        cap = model.runner.vocabulary.lengths([text])[0] + 3
        options = {"json_schema": PET, "extractive": True, "max_length": cap, **prefers(model.runner.vocabulary, text)}
        assert model.predict(TEXTS[1], **options) == text == "".join(model.stream(TEXTS[1], **options))
    assert "length cap" not in caplog.text


def test_extractive_copies_from_the_cells_and_not_from_the_template(run):
    model = ipu_t5.load(run)
    for value, is_span in (("cat runs", True), ("cat sings", False), ("there", False)):
        text = json.dumps({"cat": value, "sings": "here"})
        options = {"json_schema": PET, "max_length": 60, **prefers(model.runner.vocabulary, text)}
        assert model.predict(TEXTS[0], **options) == text
        found = json.loads(model.predict(TEXTS[0], extractive=True, **options))["cat"]
        assert found in TEXTS[0] and (found == value) == is_span


def test_the_length_cap_closes_an_output_or_raises(run, caplog):
    for search in SEARCHES:
        model = ipu_t5.load(run)  # One model doesn't repeat its warning.
        endless = prefers(model.runner.vocabulary, '{"cat": "' + "red " * 200)
        caplog.clear()
        for output in outputs_of(model, TEXTS[0], search, json_schema=PET, max_length=70, **endless):
            jsonschema.validate(json.loads(output), PET)
            assert output.count("red") > 25
        assert "1 of 1 outputs hit the length cap of 70 tokens and were closed early" in caplog.text
        with pytest.raises(UserError, match=r"length cap of 5 tokens.*Raise max_length"):
            outputs_of(model, TEXTS[0], search, json_schema=PET, max_length=5)
    with pytest.raises(UserError, match="length cap"):
        list(model.stream(TEXTS[0], json_schema=PET, max_length=5))
    with pytest.raises(UserError, match="no span of its input"):
        model.predict("red", json_schema={"type": "string", "minLength": 9}, extractive=True)


def test_far_from_the_cap_a_greedy_choice_costs_no_mask_and_no_ending(run, monkeypatch):
    runner = ipu_t5.load(run).runner
    search = runner.search_config({"regex": "[^@]*", "max_length": 400})
    (prompt,) = runner.prompts(runner.tokenize("texts", ["red"]).inputs, search, 0, ["red"])
    for name in ("allowed", "ending"):
        monkeypatch.setattr(constraint.Constraint, name, lambda *_: pytest.fail("It did the costly work."))
    beam = [0, *runner.vocabulary.encode("red cat " * 20)]
    assert all(prompt.processors[0].allows(beam[:end], beam[end]) for end in range(1, len(beam)))


def test_the_constraint_wins_over_other_options(run):
    options = {"min_length": 30, "no_repeat_ngram_size": 1}
    for search in SEARCHES:
        assert set(outputs_of(ipu_t5.load(run), "red", search, choices=["cat cat cat"], **options)) == {"cat cat cat"}


def test_a_recursive_pydantic_class_and_a_file(run, tmp_path):
    pydantic = pytest.importorskip("pydantic")

    class Node(pydantic.BaseModel):
        name: str
        children: "list[Node]"

    (tmp_path / "node.json").write_text(json.dumps(Node.model_json_schema()))
    assert Decoding(json_schema=Node) == Decoding(json_schema=tmp_path / "node.json")
    for output in ipu_t5.load(run).predict(TEXTS[0], json_schema=Node, max_length=80, temperature=1.0, n_best=3):
        Node.model_validate_json(output)
        assert json.loads(output).keys() == {"name", "children"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": PET}, "can't write '\"' '{' '}'.*Train the model"),
        ({"choices": ["red", "中"]}, "can't write '中'"),
        ({"choices": ["red", " red"]}, "drops the space"),
        ({"regex": r"red|cat\{"}, "can't write '{'"),
        ({"regex": r"red[{}]"}, "can't write some"),
        ({"regex": "(red"}, "regex can't be enforced: unclosed group"),
        ({"regex": "red\\"}, "lone backslash"),
        ({"json_schema": {"$defs": {"unused": {"enum": 5}}}}, "enum: 5"),
        ({"regex": "(?=red)"}, "regex can't be enforced"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "can't be enforced"),
        ({"json_schema": {"type": "text"}}, "can't be enforced"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "can't be enforced"),
        ({"json_schema": {"items": {"$ref": "other.json#/a"}}}, "no other document is ever fetched"),
        ({"json_schema": "absent.json"}, "There is no file"),
        ({"json_schema": "{'type': 1}"}, "can't be read as JSON"),
        ({"json_schema": ["string"]}, "must be a dict"),
        ({"choices": "red"}, "must be a list of strings"),
        ({"choices": []}, "must be a list of strings"),
        ({"choices": ["red"], "regex": "red"}, "only one of"),
        ({"extractive": True}, "needs a json_schema"),
    ],
)
def test_refusals(family, options, message):
    with pytest.raises(UserError, match=message):
        family("t5").predict("red", **options)


def test_without_llguidance(family, monkeypatch):
    model = family("t5")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"ipu_t5\[structured\]"):
        model.predict("red", regex="dog")
    monkeypatch.setattr(grammar, "_OLDEST_PYTHON", (4, 0))
    with pytest.raises(ImportError, match=r"needs Python 4\.0 or later"):
        model.predict("red", regex="dog")


@pytest.mark.slow
@pytest.mark.usefixtures("poptorch")
def test_every_estimator_gives_the_same_outputs(run):
    on_ipu = ipu_t5.IPUEstimator(target="rehearsal", precision="float32")
    models = [ipu_t5.load(run), ipu_t5.load(run, estimator=on_ipu)]
    for search in SEARCHES[:3]:
        first, second = (x.predict(TEXTS, json_schema=PET, extractive=True, max_length=40, **search) for x in models)
        assert first == second


def test_a_pickled_prompt_and_dropped_states_change_nothing(run, monkeypatch):
    runner = ipu_t5.load(run).runner
    options = runner.search_config({"regex": "(red|cat| ){30}", "beam_size": 2})
    inputs = runner.tokenize("texts", TEXTS).inputs
    expected = runner.generate(inputs, options, 0, TEXTS)
    monkeypatch.setattr(constraint, "_KEPT_STATES", 1)
    assert runner.search(pickle.loads(pickle.dumps(runner.prompts(inputs, options, 0, TEXTS))), options) == expected


def test_validation_eval_export_and_flags(run, tmp_path, pieces, command, caplog):
    rows = [{"text": text, "json": {"cat": text[:3], "sings": "here"}} for text, _ in tiny.pairs(6)]
    dataset = ipu_t5.Dataset(
        {"train": rows, "validation": rows[:2]}, inputs="text", targets="json", metrics="json_validity"
    )
    options = {"json_schema": PET, "extractive": True, "max_length": 40}
    validation = ipu_t5.Validation(every=1, metric="json_validity", **options)
    tiny.model(tmp_path / "run", pieces, sequence_length=None, validation=validation).train(dataset, 1)
    model = ipu_t5.Model(tmp_path / "run")
    model.train(dataset, 2)
    assert model.validation == validation and "changed" not in caplog.text
    assert [model.eval(dataset, **each)[0]["json_validity"] for each in (options, {"max_length": 4})] == [100, 0]

    exported = ipu_t5.load(model.export(tmp_path / "export", **options))
    assert exported.predict(TEXTS) == model.predict(TEXTS, **options)
    assert exported.predict(TEXTS[0], choices=["dog"]) == "dog"
    assert exported.predict(TEXTS[0], json_schema=None) == model.predict(TEXTS[:1], max_length=40)[0]

    (tmp_path / "pet.json").write_text(json.dumps(PET))
    (tmp_path / "texts.txt").write_text(TEXTS[0])
    predict = ["predict", "--model_dir", "run", "--input_file", "texts.txt", "--max_length", 40]
    printed = command(*predict, "--json_schema", "pet.json", "--extractive")
    assert json.loads(printed) == json.loads(exported.predict(TEXTS[0]))
    assert command(*predict, "--choices", "red cat", "dog").strip() in ("red cat", "dog")


@pytest.mark.slow
def test_the_snips_example(tmp_path, run_python):
    files = {"seq.in": "play red  cat or dog ", "seq.out": "O B-track I-track O B-track", "label": "PlayMusic"}
    for split in ("train", "test"):
        (tmp_path / "snips" / split).mkdir(parents=True)
        for name, line in files.items():
            (tmp_path / "snips" / split / name).write_text(f"{line}\n" * 2)
    model = families.write_model(tmp_path / "model", "codet5")
    printed = run_python(
        ROOT / "examples" / "snips.py", "snips", "run", "--model_spec", model, "--minutes", 0.05
    ).stdout
    assert "Constrained: {'valid': 100.0, 'made_up': 0," in printed


def test_export_refuses_a_constraint_that_could_never_be_met(make_model, tmp_path):
    for options, message in (({"choices": ["猫"]}, "can't write '猫'"), ({"regex": "("}, "can't be enforced")):
        with pytest.raises(UserError, match=message):
            make_model().export(tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()


def test_an_output_that_cannot_be_ended_is_named_by_its_input(run):
    with pytest.raises(UserError, match=r"no span of its input.*Its input is '.*blue dog'"):
        ipu_t5.load(run).predict(["blue dog"], json_schema={"type": "string", "minLength": 9}, extractive=True)


def test_a_choice_is_written_in_its_usual_tokens(run):
    model, choices = ipu_t5.load(run), ["red cat", "red", "dog"]
    found = model.predict(TEXTS[0], choices=choices, beam_size=8, n_best=8, alpha=0.0, return_scores=True)
    assert dict(found) == pytest.approx(dict(zip(choices, model.score(TEXTS[0], choices))), abs=1e-4)
    assert len(found) == 3
    assert model.predict(TEXTS[0], choices=["red  cat "]) == "red  cat "
