"""Prompts, labels and errors, on invented rows in each official layout and in the hub's."""

import hashlib
import json

import pytest
from pytest import approx

import ipu_t5
from ipu_t5 import tasks
from ipu_t5.cli.tasks import task_lines
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.public_datasets import HubFiles
from ipu_t5.data.tables import row_cache
from tests.tasks.reading import pairs, scores

PAIR = {"sentence1": "A", "sentence2": "B"}
NLI = {"premise": "P", "hypothesis": "H"}
MNLI_FILE = "sentence1\tsentence2\tlabel1\tgold_label\nP\tH\tneutral\tcontradiction"
# The official file and its text, the same row as the hub has it, and the example that both must give.
GLUE = {
    "cola": ("CoLA/dev", "x\t0\t*\tS", {"sentence": "S", "label": 0}, "cola sentence: S", "unacceptable"),
    "sst2": ("SST-2/dev", "sentence\tlabel\nS\t1", {"sentence": "S", "label": 1}, "sst2 sentence: S", "positive"),
    "mrpc": ("MRPC/dev", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n0\t1\t2\tA\tB", {**PAIR, "label": 0},
             "mrpc sentence1: A sentence2: B", "not_equivalent"),
    "qqp": ("QQP/dev", 'id\tquestion1\tquestion2\tis_duplicate\r\n7\t"A\tB\t1\r\n',
            {"question1": '"A', "question2": "B", "label": 1}, 'qqp question1: "A question2: B', "duplicate"),
    "stsb": ("STS-B/dev", "sentence1\tsentence2\tscore\nA\tB\t3.750", {**PAIR, "label": 3.75},
             "stsb sentence1: A sentence2: B", "3.8"),
    "qnli": ("QNLI/dev", "question\tsentence\tlabel\nQ\tS\tentailment", {"question": "Q", "sentence": "S", "label": 0},
             "qnli question: Q sentence: S", "entailment"),
    "rte": ("RTE/dev", "sentence1\tsentence2\tlabel\nA\tB\tnot_entailment", {**PAIR, "label": 1},
            "rte sentence1: A sentence2: B", "not_entailment"),
    "wnli": ("WNLI/dev", "sentence1\tsentence2\tlabel\nA\tB\t1", {**PAIR, "label": 1},
             "wnli sentence1: A sentence2: B", "entailment"),
    "mnli": ("MNLI/dev_matched", MNLI_FILE, {**NLI, "label": 2}, "mnli hypothesis: H premise: P", "contradiction"),
}  # fmt: skip
COPA = {"premise": "P", "choice1": "A", "choice2": "B", "question": "cause", "label": 1}
MULTIRC = {"passage": {"text": "<b>1:</b> x<br>y", "questions": [
    {"idx": 0, "question": "Q", "answers": [{"text": "A", "label": 1}, {"text": "B", "label": 0}]},
    {"idx": 1, "question": "R", "answers": [{"text": "C", "label": 1}]},
]}}  # fmt: skip
STORY = "Zed met Al.\n@highlight\nAl left\n@highlight\nZed too"
RECORD = {
    "idx": 0,
    "passage": {"text": STORY, "entities": [{"start": 0, "end": 2}, {"start": 8, "end": 9}, {"start": 23, "end": 24}]},
    "qas": [
        {"idx": 0, "query": "Q", "answers": [{"text": "Zed"}, {"text": "Al"}, {"text": "Zed"}]},
        {"idx": 1, "query": "R", "answers": [{"text": "Al"}]},
    ],
}
RECORD_INPUTS = "record query: Q entities: Al, Zed passage: Zed met Al. Al left. Zed too"
SPANS = {"span1_index": 2, "span1_text": "The dog.", "span2_index": 5, "span2_text": "it"}
WSC = {"text": "I fed the dog, so it slept.", "target": SPANS, "label": True}
SUPER_GLUE = {
    "boolq": ("BoolQ", {"question": "Q", "passage": "P", "label": True}, {"question": "Q", "passage": "P", "label": 1},
              "boolq passage: P question: Q", "True"),
    "cb": ("CB", {**NLI, "label": "neutral"}, {**NLI, "label": 2}, "cb hypothesis: H premise: P", "neutral"),
    "copa": ("COPA", COPA, COPA, "copa choice1: A choice2: B premise: P question: cause", "choice2"),
    "rte": ("RTE", {**NLI, "label": "entailment"}, {**NLI, "label": 0}, "rte hypothesis: H premise: P", "entailment"),
    "wic": ("WiC", {**PAIR, "word": "W", "label": False}, {**PAIR, "word": "W", "label": 0},
            "wic sentence1: A sentence2: B word: W", "False"),
    "multirc": ("MultiRC", MULTIRC,
                {"paragraph": "<b>1:</b> x<br>y", "question": "Q", "answer": "A", "label": 1, "idx": {"question": 0}},
                "multirc question: Q answer: A paragraph: 1: x y", "True"),
    "record": ("ReCoRD", RECORD, {"passage": STORY, "query": "Q", "entities": ["Al", "Zed"], "answers": ["Al"],
                                  "idx": {"passage": 0, "query": 0}}, RECORD_INPUTS, "Al"),
    "wsc": ("WSC", WSC, {"text": WSC["text"], **SPANS, "span1_text": "the dog", "label": 1},
            "wsc: I fed the dog, so *it* slept.", "the dog"),
}  # fmt: skip


def parquet(prefix):
    return f"{prefix}-00000-of-00001.parquet"


@pytest.mark.parametrize("name", GLUE)
def test_glue(name, hub, put):
    file, text, row, *example = GLUE[name]
    hub.publish("nyu-mll/glue", parquet(f"{name}/validation{'_matched' * (name == 'mnli')}"), [row])
    assert pairs(f"glue_{name}") == [tuple(example)]
    hub.requests.clear()
    put(f"glue/{file}.tsv", text)
    assert pairs("glue_mnli_matched_v002" if name == "mnli" else f"glue_{name}_v002") == [tuple(example)]
    assert not hub.requests


@pytest.mark.parametrize("name", SUPER_GLUE)
def test_super_glue(name, hub, put):
    folder, line, row, *example = SUPER_GLUE[name]
    hub.publish("aps/super_glue", parquet(f"{name.replace('wsc', 'wsc.fixed')}/validation"), [row])
    assert pairs(f"super_glue_{name}") == [tuple(example)]
    put(f"super_glue/{folder}/val.jsonl", json.dumps(line))
    assert pairs(f"super_glue_{name}_v102{'_simple_eval' * (name == 'wsc')}")[0] == tuple(example)


def test_diagnostic_sets_are_cast_as_mnli_and_rte(put):
    put("glue/diagnostic/diagnostic.tsv", "index\tsentence1\tsentence2\n0\tP\tH\n")
    put("super_glue/AX-b/AX-b.jsonl", json.dumps({"sentence1": "P", "sentence2": "H", "label": "not_entailment"}))
    assert pairs("glue_ax", "test") == [("mnli hypothesis: H premise: P", "<unk>")]
    assert pairs("super_glue_axb", "test") == [("rte hypothesis: H premise: P", "not_entailment")]


def test_grouped_tasks_score_each_question_once(put):
    put("super_glue/MultiRC/val.jsonl", json.dumps(MULTIRC))
    put("super_glue/ReCoRD/val.jsonl", json.dumps(RECORD))
    assert scores("super_glue_multirc", ["True", "maybe", "True"]) == approx({"f1": 80, "exact_match": 50})
    assert [target for _, target in pairs("super_glue_record")] == ["Al", "Zed", "Al"]
    assert scores("super_glue_record", ["zed", "zed", "Zed"]) == {"em": 50, "f1": 50}


def test_withheld_labels_give_no_metrics(put):
    put("glue/CoLA/test.tsv", "index\tsentence\n0\tS\n")
    put("glue/STS-B/test.tsv", "sentence1\tsentence2\nA\tB\n")
    put("super_glue/ReCoRD/test.jsonl", json.dumps({**RECORD, "qas": [{"idx": 0, "query": "Q"}]}))
    for name in ("glue_cola", "glue_stsb", "super_glue_record"):
        assert [target for _, target in pairs(name, "test")] == ["<unk>"]
        assert scores(name, ["acceptable"], "test") == {}


def test_pronoun_tasks(put):
    put("super_glue/WSC/train.jsonl", f"{json.dumps({**WSC, 'label': False})}\n{json.dumps(WSC)}\n")
    assert len(pairs("super_glue_wsc", "train")) == len(pairs("super_glue_wsc_v102_simple_train", "train")) == 1
    put("dpr/train.c.txt", "Bees sit on items, as it suits it.\nit\nBees, items\nitems\n\n")
    assert pairs("dpr", "train") == [("wsc: Bees sit on items, as *it* suits it.", "items")]
    row = "He saw Ann's cup on the desk. Then Tom broke it.\tThen Tom broke the Desk.\t0"
    put("glue/WNLI/dev.tsv", f"sentence1\tsentence2\tlabel\n{row}\n")
    assert pairs("glue_wnli_simple_eval") == [("wsc: He saw Ann's cup on the desk. Then Tom broke *it* .", "the Desk")]
    assert [scores("glue_wnli_simple_eval", [text])["accuracy"] for text in ("cup", "desk", "")] == [100, 0, 0]


def test_squad(hub, put):
    row = {"context": "In  1,000\nyears.", "question": "When?", "answers": {"text": ["1,000", "years"]}}
    expected = [("question: When ? context: In 1 , 000 years . ", "1 , 000")]
    hub.publish("rajpurkar/squad", parquet("plain_text/validation"), [row])
    assert pairs("squad") == expected
    question = {"question": "When?", "answers": [{"text": "1,000"}, {"text": "years"}]}
    put("squad/dev-v1.1.json", json.dumps({"data": [{"paragraphs": [{"context": row["context"], "qas": [question]}]}]}))
    assert pairs("squad_v010_allanswers") == expected
    assert pairs("squad_context_free") == [("squad trivia question: When ? ", "1 , 000")]
    assert scores("squad", ["Years"]) == {"em": 100, "f1": 100}


def test_cnn_dailymail_prefers_the_original_stories_to_a_sample(put):
    put("cnn_dailymail/validation_sample.csv", ',article,highlights\r\n0,"A, b.","H .\nI ."\r\n')
    assert pairs("cnn_dailymail") == [("summarize: A, b.", "H .\nI .")]
    put("cnn_dailymail/url_lists/all_val.txt", "address\n")
    put("cnn_dailymail/cnn/stories/other.story", "")
    story = "A caption\n\nIt rained.\n\n@highlight\n\nRain\n\n@highlight\n\nMore?\n"
    put(f"cnn_dailymail/dailymail/stories/{hashlib.sha1(b'address').hexdigest()}.story", story)
    assert pairs("cnn_dailymail_v002") == [("summarize: A caption . It rained.", "Rain .\nMore?")]


def test_wmt_files(put):
    put("wmt/en-ro/newsdev2016.en", "One\rline\r\nTwo\r\n")
    romanian = put("wmt/en-ro/newsdev2016.ro", "Unu\nDoi")
    prefix = "translate English to Romanian:"
    assert pairs("wmt16_enro") == [(f"{prefix} One\rline", "Unu"), (f"{prefix} Two", "Doi")]
    romanian.write_text("Unu\n")
    with pytest.raises(ipu_t5.UserError, match=r"newsdev2016\.ro ends after 1 lines"):
        pairs("wmt16_enro")


def test_a_large_set_is_indexed_once_and_read_from_disk(put, monkeypatch, tmp_path):
    monkeypatch.setattr(row_cache, "MEMORY_LIMIT", 1000)
    monkeypatch.setenv(row_cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    for side in ("en", "de"):
        put(f"wmt/train.{side}", "".join(f"{side}{number}\n" for number in range(600)))
    expected = [(f"translate English to German: en{number}", f"de{number}") for number in range(600)]
    assert pairs("wmt14_ende", "train") == expected

    seqio.TaskRegistry.reset()
    tasks.register()
    monkeypatch.setattr(tasks.wmt, "_lines", None)  # So that reading the files again would fail.
    source = seqio.TaskRegistry.get("wmt14_ende").source
    shuffled = [row["targets"].decode() for row in source.get_dataset("train", seed=0).as_numpy_iterator()]
    assert isinstance(source.pairs("train"), row_cache.RowsOnDisk) and source.num_input_examples("train") == 600
    assert sorted(shuffled) == sorted(target for _, target in expected) and shuffled[:2] != ["de0", "de1"]


def test_the_hubs_shards_are_read_in_order_and_downloaded_once(hub):
    for index in range(3):
        rows = [{"translation": {"fr": f"fr{index}", "en": "E"}}]
        hub.publish("wmt/wmt14", f"fr-en/train-{index:05}-of-00003.parquet", rows)
    hub.publish("wmt/wmt14", parquet("de-en/train"), rows)
    expected = [("translate English to French: E", f"fr{index}") for index in range(3)]
    assert pairs("wmt14_enfr", "train") == expected
    hub.requests.clear()
    assert pairs("wmt14_enfr_v003", "train") == expected
    assert not hub.requests


def test_a_half_downloaded_split_is_completed(hub):
    for index in range(2):
        rows = [{"translation": {"fr": f"fr{index}", "en": "E"}}]
        hub.publish("wmt/wmt14", f"fr-en/train-{index:05}-of-00002.parquet", rows)
    files = HubFiles("wmt/wmt14", "fr-en/train")
    files.fetch()[1].unlink()
    assert files.cached() is None
    assert [target for _, target in pairs("wmt14_enfr", "train")] == ["fr0", "fr1"]


def test_missing_data_says_where_to_put_it(hub, put, tmp_path):
    with pytest.raises(ipu_t5.UserError, match=f"nyu-mll/glue.* Put it at {tmp_path}/data/glue/RTE/dev.tsv"):
        pairs("glue_rte")


@pytest.mark.parametrize(
    ("name", "file", "text", "message"),
    [
        ("glue_rte", "glue/RTE/dev.tsv", "A\tB\tentailment\n", "doesn't start with RTE's header"),
        ("glue_rte", "glue/RTE/dev.tsv", "sentence1\tsentence2\tlabel\nA\tB\t-\n", "row 1: the label is '-'"),
        ("glue_rte", "glue/RTE/dev.tsv", "sentence1\tsentence2\tlabel\n", "has no examples"),
        ("super_glue_cb", "super_glue/CB/val.jsonl", '{"premise": "P"}', "row 1 .* no 'hypothesis'"),
        ("super_glue_cb", "super_glue/CB/val.jsonl", json.dumps({**NLI, "label": 3}), "row 1 .* the label is 3"),
        ("super_glue_cb", "super_glue/CB/val.jsonl", json.dumps(NLI) + '\n{"prem', "line 2 isn't JSON"),
        ("cnn_dailymail", "cnn_dailymail/validation.csv", 'article,highlights\nA,H\n"B,I\n', "row 2"),
        ("squad", "squad/dev-v1.1.json", "<html>", "isn't in this data set's layout"),
    ],
)
def test_a_broken_file_is_named(name, file, text, message, put):
    put(file, text)
    with pytest.raises(ipu_t5.UserError, match=f"{file}.*{message}"):
        pairs(name)


def test_a_partial_split_is_reported_once(put, said):
    put("glue/CoLA/dev.tsv", "x\t1\t\tS\n")
    assert pairs("glue_cola") == pairs("glue_cola_v002")
    assert said().count("has 1 rows where the published split has 1,043") == 1


def test_shuffling_is_global_and_seeded_and_shards_are_disjoint(put):
    put("glue/CoLA/train.tsv", "".join(f"x\t1\t\t{number}\n" for number in range(60)))
    source = seqio.TaskRegistry.get("glue_cola").source

    def numbers(**options):
        return [int(row["inputs"].split()[-1]) for row in source.get_dataset("train", **options).as_numpy_iterator()]

    assert numbers(seed=1) == numbers(seed=1) != numbers(seed=2)
    assert sorted(n for index in (0, 1) for n in numbers(shard_info=seqio.ShardInfo(index, 2))) == list(range(60))


def test_label_words_are_in_class_order():
    words = {name: seqio.TaskRegistry.get(name).source.label_words for name in ("glue_wnli", "glue_stsb", "squad")}
    assert words == {"glue_wnli": ("not_entailment", "entailment"), "glue_stsb": (), "squad": ()}


def test_a_users_task_keeps_its_name():
    mine = ipu_t5.add_task("glue_cola", {"train": [("a", "b")]})
    tasks.register()
    assert seqio.get_mixture_or_task("glue_cola") is mine


def test_the_list_says_what_is_available_offline_without_asking_the_hub(hub, put):
    hub.publish("nyu-mll/glue", parquet("rte/validation"), [GLUE["rte"][2]])
    pairs("glue_rte")
    hub.requests.clear()
    put("glue/RTE/train.tsv", "never read")
    put("text/book.txt", "never read")
    ipu_t5.add_task("mine", {"train": [("a", "b")]})
    listed = {line.split()[0]: " ".join(line.split()[1:]) for line in task_lines() if line}
    assert listed["glue_rte"] == "partly train, validation, [test]"
    assert listed["squad"] == "no [train], [validation]"
    assert listed["text_prefix_lm"] == listed["normalize_dates"] == "yes train, validation"
    assert listed["glue_proportional"].startswith("partly [train], [validation]")
    assert listed["mine"] == "- train"
    assert not hub.requests
