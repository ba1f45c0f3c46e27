"""An export's model card and decoding settings, as other libraries read them."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import ipu_t5
from ipu_t5 import schedules
from tests import tiny
from tests.reports.reading import MARKUP, Page, labelled_task, lines


def card_of(folder):
    return ModelCard.load(Path(folder) / "README.md")


def listed(text):
    return {name: value.strip("`") for name, value in re.findall(r"^- (.+?): (.*)$", text, re.MULTILINE)}


def test_the_card_says_what_led_to_those_weights(make_model, task, tmp_path):
    first = make_model(
        batch_size=6,
        optimizer=ipu_t5.AdamW(eps=1e-6),
        learning_rate_schedule=[0.02, schedules.LinearWarmup(2)],
        objective=ipu_t5.Objective(label_smoothing=0.1),
        estimator=ipu_t5.TorchEstimator("cpu", micro_batch_size=2),
        validation=ipu_t5.Validation(every=2, loss_only=True),
        seed=7,
    )
    first.train(task, 2)
    first.train(task, 4)
    (result,) = first.eval(task, max_length=3)
    later = make_model(batch_size=2, validation=None)
    later.train(labelled_task(), 5)

    card = card_of(later.export(checkpoint_step=4))
    found = listed(card.text)
    expected = {
        "learning_rate": "0.02",
        "train_batch_size": "2",
        "gradient_accumulation_steps": "3",
        "seed": "7",
        "total_train_batch_size": "6",
        "eval_batch_size": "automatic",
        "total_eval_batch_size": "automatic",
        "distributed_type": "CPU",
        "lr_scheduler_warmup_steps": "2",
        "training_steps": "4",
        "training precision": "float32",
        "label_smoothing_factor": "0.1",
        "transformers": transformers.__version__,
    }
    assert {name: found[name] for name in expected} == expected
    assert found["optimizer"].startswith("AdamW(betas=[0.9, 0.999], eps=1e-06")
    assert "LinearWarmup" in found["lr_scheduler_type"] and torch.__version__.startswith(found["torch"])
    loss, score = card.data.eval_results
    assert (loss.metric_type, loss.metric_value) == ("loss", lines(first.model_dir, "validation")[1]["metrics"]["loss"])
    assert (score.dataset_name, score.metric_type, score.metric_value) == ("words", "accuracy", result["accuracy"])
    assert "random weights" in card.text and "`labels`" not in card.text and str(tmp_path) not in card.content

    card = card_of(later.export())
    assert re.findall("### (Step.*)", card.text) == ["Steps 1 to 4", "Step 5"]
    assert not card.data.eval_results and "weren't evaluated" in card.text


def test_a_rehearsal_is_not_called_an_ipu(make_model, task):
    model = make_model(estimator=ipu_t5.IPUEstimator(target="rehearsal", micro_batch_size=1, inference_batch_size=2))
    model.train(task, 1)
    found = listed(card_of(model.export()).text)
    names = ("distributed_type", "train_batch_size", "gradient_accumulation_steps", "total_eval_batch_size")
    assert [found[name] for name in names] == ["CPU", "1", "4", "2"]


@pytest.mark.pretrained
def test_the_base_model_is_named_as_the_hub_knows_it(tmp_path):
    card = card_of(ipu_t5.Model(tmp_path / "run", "google-t5/t5-small").export())
    assert card.data.base_model == "google-t5/t5-small" and "without training it" in card.text


def test_users_text_stays_text_and_their_edits_are_kept(make_model, capsys):
    from markdown_it import MarkdownIt

    name, metric = "_a_ *b* <i>: #c", f"{MARKUP}\n---\nlicense: x"
    task = labelled_task(metrics=[lambda targets, predictions: {metric: 1.5}])
    model = make_model(name)
    model.train(task, 1)
    model.eval(task, max_length=1)
    model.export()
    folder = Path(model.export())
    card = card_of(folder)
    assert (card.data.model_name, card.data.eval_results[0].metric_type, card.data.license) == (name, metric, None)
    page = Page(MarkdownIt().enable("table").render(card.text))
    assert name in page.texts and page.tables[0][1][1][-2:] == [" ".join(metric.split()), "1.5"]
    assert not {"img", "i", "em", "a"} & {tag for tag, _ in page.tags}
    assert not (folder / "README.generated.md").exists()

    edited = card.content.replace("## Use", "## Limits\n\nOnly for cats.\n\n## Use")
    (folder / "README.md").write_text(edited, encoding="utf-8")
    model.export()
    assert (folder / "README.md").read_text(encoding="utf-8") == edited and "Keeping" in capsys.readouterr().err
    assert "## Results" in (folder / "README.generated.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.T5_1_1], ids=["1.0", "1.1"])
def test_transformers_and_ctranslate2_write_our_long_outputs(make_model, architecture, tmp_path):
    rows = [(word, " ".join([word, *tiny.WORDS[:5]] * 10)) for word in tiny.WORDS[5:9]]
    task = ipu_t5.add_task("long", {"train": rows}).name
    model = make_model(model_spec=architecture, sequence_length=64, learning_rate_schedule=0.03, dropout_rate=0)
    model.train(task, 25)
    texts, folder = [text for text, _ in rows], model.export(max_length=30)
    ours = model.predict(texts, max_length=30)
    assert min(len(text.split()) for text in ours) > 20

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    outputs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(**inputs)
    assert tokenizer.batch_decode(outputs, skip_special_tokens=True) == ours

    ctranslate2 = pytest.importorskip("ctranslate2")
    converted = ctranslate2.converters.TransformersConverter(folder).convert(str(tmp_path / "converted"))
    pieces = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in texts]
    results = ctranslate2.Translator(converted).translate_batch(pieces, beam_size=1, max_decoding_length=30)
    assert [tokenizer.decode(tokenizer.convert_tokens_to_ids(each.hypotheses[0])) for each in results] == ours


@pytest.mark.parametrize(
    ("gin_file", "expected"),
    [
        ("beam_search", {"num_beams": 4, "length_penalty": 0.6}),
        ("nucleus", {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 0.9}),
    ],
)
def test_decoding_options_become_the_defaults_of_generate(make_model, gin_file, expected):
    ipu_t5.parse_gin(f"decoding/{gin_file}.gin")
    config = transformers.GenerationConfig.from_pretrained(make_model().export(max_length=40))
    assert {name: getattr(config, name) for name in (*expected, "max_length")} == {**expected, "max_length": 41}


def test_the_card_names_the_constraint_that_generate_lacks(make_model, tmp_path):
    assert "constrain" not in card_of(make_model().export()).text
    constrained = make_model().export(tmp_path / "constrained", choices=["red", "blue"])
    text = card_of(make_model("next", constrained).export()).text  # It is the model's own now.
    assert "constrained to the `choices`" in text and "`generate` doesn't apply" in text


def test_an_export_leaves_no_weights_of_another_kind_behind(make_model, tmp_path):
    make_model().export(tmp_path / "out")
    make_model("cut", ipu_t5.Architecture(**tiny.SIZES, cut_cross_attention=True)).export(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.safetensors")] == ["cae_t5.safetensors"]
    assert card_of(tmp_path / "out").data.library_name == "ipu_t5"


@pytest.mark.parametrize("recipe", [None, ipu_t5.Infilling()], ids=["rewriting", "infilling"])
def test_a_rewriters_card_has_code_that_runs_and_only_the_overall_scores(make_model, monkeypatch, capsys, recipe):
    texts = {"cat's": ["red cat runs", "cat sleeps here"] * 4, "dog": ["blue dog sings", "dog runs there"] * 4}
    task = ipu_t5.add_attribute_task("pets", {"train": texts, "validation": texts}).name
    model = make_model(objective=recipe, validation=ipu_t5.Validation(metric="accuracy", max_examples=2, max_length=2))
    model.train(task, 1)
    model.eval(task, strength=2, max_length=2)
    card = card_of(model.export())
    assert "strength 2, classifier quick" in card.text and "greedy" not in card.text
    assert ("3 distinct" in card.text, card.data.library_name) == (
        (True, "ipu_t5") if recipe else (False, "transformers")
    )
    assert any("/" in name for name in lines(model.model_dir, "validation")[0]["metrics"])
    assert "accuracy" in card.data.metrics and not any("/" in name for name in card.data.metrics)
    monkeypatch.chdir(model.model_dir)
    exec(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith("[")
