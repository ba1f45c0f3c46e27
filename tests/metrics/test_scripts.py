"""The text metrics in each script. Expected values come from sacreBLEU, from rouge-score, or by hand."""

# ruff: noqa: RUF001

import copy
import functools
import json
import pickle
import unicodedata
from pathlib import Path

import pytest
import sacrebleu
from pytest import approx
from rouge_score.rouge_scorer import RougeScorer

import ipu_t5
from ipu_t5 import metrics
from ipu_t5.attributes.evaluation import Rewrite, RewriteScorer
from ipu_t5.attributes.judges import Judges
from ipu_t5.cli import main
from ipu_t5.compat import t5
from ipu_t5.core.tensorflow import seqio
from tests.reports import reading

# Five words, or five characters where there are no spaces, and a sixth that nearly is the last.
WORDS = {
    "French": "il a très bien mangé mangè",
    "German": "wir würden es gern hören hüren",
    "Polish": "to jest bardzo duży żółw żałw",
    "Russian": "кошка спит на нашем окне окно",
    "Greek": "η γάτα κοιμάται στο σπίτι σπίτια",
    "Arabic": "القطة تنام هنا كل يَوْم يَوْمِي",
    "Hebrew": "החתול ישן כאן כל יוֹם יוֹמִי",
    "Hindi": "बिल्ली यहाँ रोज़ सोती है हैं",
    "Korean": "고양이가 매일 여기서 잠을 잔다 잤다",
    "Chinese": "小 猫 在 睡 觉 着",
    "Japanese": "ね こ が 寝 る た",
    "Thai": "ฉั น กิ น ดี ดู",
}
UNSPACED = {"Chinese": "zh", "Japanese": "char", "Thai": "char"}
ENGLISH = ["Beyoncé sang at the café. Then she left . It cost £5", "Peñaflorida won 3–1 on Sunday"]
ENGLISH_OUTPUTS = ["Then she left. Beyonce sang at the cafe . It cost 5", "Penaflorida won 3-1"]


def texts(language):
    """A reference, and a prediction whose last word is wrong."""
    *words, last, wrong = WORDS[language].split()
    space = "" if language in UNSPACED else " "
    return space.join([*words, last]), space.join([*words, wrong])


@pytest.mark.parametrize("language", WORDS)
def test_rouge_and_squad_count_whole_words(language):
    reference, prediction = texts(language)
    expected = {"rouge1": 80, "rouge2": 75, "rougeLsum": 80, "rouge_tokenizer": "unicode"}
    assert metrics.rouge([reference], [prediction]) == approx(expected)
    f1 = 75 if language == "French" else 80  # Its "a" is dropped, like the article.
    for metric in (metrics.squad, metrics.trivia_qa):
        assert metric([reference], [prediction]) == approx({"em": 0, "f1": f1, "squad_tokenizer": "unicode"})


@pytest.mark.parametrize("language", WORDS)
def test_case_composition_and_punctuation_are_not_mistakes(language):
    reference, _ = texts(language)
    prediction = f"«{unicodedata.normalize('NFD', reference.upper())}»\u200f\u3002"
    assert metrics.rouge([reference], [prediction])["rouge2"] == 100
    assert metrics.squad([reference], [prediction])["em"] == 100


@pytest.mark.parametrize("language", WORDS)
def test_bleu_and_chrf_are_sacrebleus(language):
    reference, prediction = texts(language)
    name = UNSPACED.get(language, "intl")
    expected = sacrebleu.corpus_bleu([prediction], [[reference]], tokenize=name).score
    assert expected > 50
    assert metrics.bleu([reference], [prediction]) == approx({"bleu": expected, "bleu_tokenizer": name})
    assert metrics.chrf([reference], [prediction])["chrf"] == sacrebleu.corpus_chrf([prediction], [[reference]]).score


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("小猫睡觉\u3002", "大狗在叫\uff01"),
        ("बिल्ली सोती है\u0964 ", "कुत्ता भौंकता रहा\u0964 "),
        ("أين القطة\u061f ", "الكلب هنا. "),
        ("кошка спит. ", "пёс лает! "),
    ],
)
def test_rouge_lsum_ends_sentences_in_each_script(first, second):
    found = metrics.rouge([first + second], [second + first], ["rougeL", "rougeLsum"])
    assert found["rougeL"] < 60 and found["rougeLsum"] == 100


def test_latin_words_stay_whole_among_chinese():
    # 我, 用, pytorch, 2, 写: four of five.
    assert metrics.rouge(["我用PyTorch 2写"], ["我用Python 2写"])["rouge1"] == approx(80)
    assert metrics.squad(["维生素A"], ["维生素"])["f1"] == approx(100 * 6 / 7)


def test_a_stray_row_in_another_script_is_scored_and_leaves_the_english_alone():
    english, chinese = ["the grey cat sat on our new mat, as it does"] * 99, "小猫在窗台上睡觉"
    rows = [*english, chinese]
    assert metrics.rouge(rows, rows) == {
        **dict.fromkeys(metrics.text.ROUGE_KEYS, 100),
        "rouge_tokenizer": "ascii+unicode",
    }
    outputs = [text.replace("new", "old") for text in english]
    expected = sacrebleu.corpus_bleu([*outputs, "小 猫 在 窗 台 上"], [[*english, " ".join(chinese)]], tokenize="intl")
    found = metrics.bleu(rows, [*outputs, chinese[:6]])
    assert found == approx({"bleu": expected.score, "bleu_tokenizer": "intl+zh"})


def test_a_japanese_corpus_has_one_tokenizer_for_all_its_rows():
    references = [texts("Japanese")[0]] * 18 + ["東京都庁", "iPhone 15"]
    predictions = [texts("Japanese")[1]] * 18 + ["東京都", "iPhone 14"]
    expected = sacrebleu.corpus_bleu(predictions, [references], tokenize="char").score
    assert metrics.bleu(references, predictions) == approx({"bleu": expected, "bleu_tokenizer": "char"})


@pytest.mark.parametrize("metric", [metrics.rouge, metrics.squad, metrics.bleu])
def test_predictions_never_choose_the_tokenizer(metric):
    for reference in ("the cat sleeps", "кошка спит", "小猫睡觉"):
        results = [metric([reference], [prediction]) for prediction in ("", "a cat", "кошка", "小猫")]
        assert len({result[f"{metric.__name__}_tokenizer"] for result in results}) == 1


@pytest.mark.parametrize(("reference", "prediction"), list(zip(ENGLISH, ENGLISH_OUTPUTS)))
def test_english_with_the_odd_accent_keeps_the_published_rules(reference, prediction):
    scores = RougeScorer(metrics.text.ROUGE_KEYS).score(*(t.replace(" . ", " .\n") for t in (reference, prediction)))
    expected = {name: 100 * score.fmeasure for name, score in scores.items()}
    assert metrics.rouge([reference], [prediction]) == approx({**expected, "rouge_tokenizer": "ascii"})
    # SQuAD's script deletes a hyphen, and keeps a dash.
    assert metrics.squad([reference + " 1914–18"], [reference + " 1914-18"])["em"] == 0


def test_a_tokenizer_can_be_given(make_model):
    by_character = functools.partial(metrics.bleu, tokenizer="char")
    task = ipu_t5.add_task("given", {"validation": [("red", "cat")]}, metrics=[by_character])
    assert make_model().eval(task, max_length=2)[0]["bleu_tokenizer"] == "char"
    assert metrics.rouge(["кошка"], ["кошка"], tokenizer="ascii")["rouge1"] == 0
    assert metrics.squad(["“cat”"], ["cat"], tokenizer="unicode")["em"] == 100
    with pytest.raises(ipu_t5.UserError, match="unicode"):
        metrics.rouge(["cat"], ["cat"], tokenizer="zh")


def test_the_t5_librarys_metrics_keep_its_tokenizers():
    theirs, (reference, prediction) = t5.evaluation.metrics, texts("Chinese")
    assert theirs.rouge([reference], [reference]) == dict.fromkeys(metrics.text.ROUGE_KEYS, 0)
    assert theirs.bleu([reference], [prediction]) == {"bleu": 0}
    assert (
        theirs.squad([[reference]], [prediction]) == theirs.trivia_qa([[reference]], [prediction]) == {"em": 0, "f1": 0}
    )


def test_a_mean_over_groups_names_their_tokenizers():
    rows = [{"value": text, "group": text} for text in ("cat", "кошка")]
    found = metrics.mean_group_metric(metrics.squad)(rows, rows)
    assert found == {"em": 100, "f1": 100, "squad_tokenizer": "ascii+unicode"}


@pytest.mark.parametrize(
    ("source", "rewrite", "name"),
    [
        ("这家店的汤很难喝", "这家店的汤很好喝", "zh"),
        ("этот «суп» был очень плохим", "этот «суп» был очень хорошим", "intl"),
        ("the “soup” was so very bad", "the “soup” was so very good", "13a"),
    ],
)
def test_the_bleu_of_rewrites(source, rewrite, name):
    panel = RewriteScorer(Judges(), ["bad", "good"], {"bad": [source] * 9, "good": [rewrite] * 9})
    found = panel.scores(panel.judge([Rewrite("bad", "good", source, rewrite, (rewrite,))]))
    expected = sacrebleu.corpus_bleu([rewrite], [[source]], tokenize=name).score
    assert found["self_bleu"] == found["bad_to_good/self_bleu"] == approx(expected)
    assert (found["reference_bleu"], found["bleu_tokenizer"]) == (approx(100), name)


def test_seqios_evaluator_logs_the_name_as_text(pieces, tmp_path):
    import tensorflow as tf

    vocabulary, rows = seqio.SentencePieceVocabulary(str(pieces)), {"inputs": ["red"], "targets": ["Łódź"]}
    seqio.TaskRegistry.remove("evaluated")
    seqio.TaskRegistry.add(
        "evaluated",
        seqio.FunctionDataSource(
            lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(rows), ["validation"]
        ),
        {name: seqio.Feature(vocabulary) for name in rows},
        preprocessors=[seqio.preprocessors.tokenize],
        metric_fns=[metrics.rouge, metrics.bleu, metrics.chrf, metrics.squad],
    )
    loggers = [seqio.PyLoggingLogger, seqio.TensorBoardLogger, seqio.JSONLogger]
    evaluator = seqio.Evaluator(
        "evaluated", seqio.EncDecFeatureConverter(pack=False), logger_cls=loggers, log_dir=tmp_path
    )
    future, *_ = evaluator.evaluate(compute_metrics=True, step=1, predict_fn=lambda _: [(0, vocabulary.encode("Łódź"))])
    future.result()
    logged = json.loads((tmp_path / "evaluated-metrics.jsonl").read_text())
    assert (logged["rouge1"], logged["rouge_tokenizer"], logged["bleu_tokenizer"]) == (100, "unicode", "intl")


def test_the_name_travels_as_a_plain_string():
    name = metrics.rouge(["cat"], ["cat"])["rouge_tokenizer"]
    assert isinstance(name, seqio.metrics.Text)
    assert {pickle.loads(pickle.dumps(name)), copy.deepcopy(name), name} == {"ascii"}
    assert (repr(name), json.dumps(name)) == ("'ascii'", '"ascii"')


def test_a_run_validates_records_and_prints_a_result_with_a_name(make_model, tmp_path, capsys):
    (tmp_path / "rows.tsv").write_text("red cat\tŁódź\nblue dog\tŁódź Łódź\n" * 2, encoding="utf-8")
    task = ipu_t5.add_task("cities", dict.fromkeys(["train", "validation"], tmp_path / "rows.tsv"), metrics=["rouge"])
    model = make_model(validation=ipu_t5.Validation(metric="rouge1"))
    model.train(task, 1)
    results = model.eval(task, "best")
    assert results[0]["rouge_tokenizer"] == "unicode" and "<td>unicode</td>" in results._repr_html_()
    for kind in ("validation", "eval"):
        (entry,) = reading.lines(model.model_dir, kind)
        assert entry["metrics"]["rouge1"] == results[0]["rouge1"]
        assert entry["tokenizers"] == {"rouge_tokenizer": "unicode"}
    for page in (ipu_t5.write_report(model.model_dir), f"{model.export()}/README.md"):
        assert "greedy, rouge_tokenizer unicode" in Path(page).read_text(encoding="utf-8")
    board = reading.tensorboard(model.model_dir)
    assert reading.scalars(board, "validation/cities/rouge1") == [(1, approx(results[0]["rouge1"]))]

    capsys.readouterr()
    assert main(["eval", "--model_dir", str(model.model_dir)]) == 0
    assert json.loads(capsys.readouterr().out)["rouge_tokenizer"] == "unicode"
