"""`TextModel.classify`, `rank` and `embed`, against Transformers."""

import itertools

import numpy as np
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5 import UserError
from tests import tiny
from tests.tokenizers import families

TEXTS = ["red cat runs", "dog", "bird sings here there green blue"]
LABELS = ["red", "red cat", "blue dog sleeps", "red cat sings"]
PAIRS = [{"asked": query, "found": text} for query in ("cat", "dog") for text in TEXTS]


class Peer:
    """A model in Transformers."""

    def __init__(self, source):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.network = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).requires_grad_(False)

    def ids(self, text):
        return self.tokenizer(text, return_tensors="pt").input_ids

    def probabilities(self, text, labels):
        scores = [-self.network(self.ids(text), labels=ids).loss * ids.numel() for ids in map(self.ids, labels)]
        return dict(zip(labels, torch.stack(scores).softmax(0).tolist()))

    def mono_t5(self, text, words=("true", "false")):
        logits = self.network(self.ids(text), decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
        return logits[[self.ids(word)[0, 0].item() for word in words]].log_softmax(0)[0].item()

    def embeddings(self, texts):
        batch = self.tokenizer(texts, padding=True, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        return ((self.network.encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


def exported(folder, pieces, rows, inputs, **settings):
    run = tiny.model(folder / "run", pieces, **{"sequence_length": None, **settings})
    run.train(ipu_t5.Dataset(rows, inputs=inputs, targets="label"), 1)
    return run.export(folder / "export")


def labelled(rows, labels):
    return [{**row, "label": label} for row, label in zip(rows, itertools.cycle(labels))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pieces):
    rows = labelled([{"text": text} for text, _ in tiny.pairs(24)], LABELS)
    return exported(tmp_path_factory.mktemp("classifier"), pieces, rows, "sings {text}")


@pytest.fixture(scope="module")
def model(folder):
    return ipu_t5.load(folder, device="cpu")


@pytest.fixture(scope="module")
def peer(folder):
    return Peer(folder)


@pytest.mark.parametrize("kernels", ["native", "none"])
def test_each_gives_what_transformers_does(folder, peer, kernels, request):
    if kernels == "none":
        request.getfixturevalue("without_native_kernels")
    model, prompts = ipu_t5.load(folder, device="cpu"), [f"sings {text}" for text in TEXTS]
    for found, prompt in zip(model.classify(TEXTS), prompts):
        assert found == pytest.approx(peer.probabilities(prompt, LABELS), rel=1e-3)
        assert list(found.values()) == sorted(found.values(), reverse=True)
        assert sum(found.values()) == pytest.approx(1, abs=1e-12)

    scores = model.rank("blue", TEXTS, prompt="{document} here {query}", words=["cat runs", "dog"])
    assert scores == pytest.approx([peer.mono_t5(f"{text} here blue", ["cat", "dog"]) for text in TEXTS], abs=1e-4)

    embeddings = model.embed(TEXTS)
    assert embeddings.dtype == np.float32
    np.testing.assert_allclose(embeddings, peer.embeddings(prompts), atol=1e-4)
    np.testing.assert_allclose(model.embed(TEXTS, inputs=None), peer.embeddings(TEXTS), atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_probabilities_are_the_softmax_of_the_scores(folder, precision):
    model = ipu_t5.load(folder, precision=precision, device="cpu")
    expected = torch.tensor(model.score(TEXTS[0], LABELS), dtype=torch.float64).softmax(0).tolist()
    assert model.classify(TEXTS[0], LABELS) == pytest.approx(dict(zip(LABELS, expected)), rel=1e-9)


def test_one_text_rows_and_nothing(model):
    assert model.classify([{"id": 1, "text": TEXTS[0]}]) == [model.classify(TEXTS[0])]
    assert model.classify("cat", np.array(["red", "red"])) == {"red": 1.0}
    assert model.embed(TEXTS[0]).tolist() == model.embed(TEXTS)[0].tolist()
    assert model.classify([]) == model.rank("cat", [], prompt="{query} {document}", words=["red", "blue"]) == []
    assert model.embed([]).shape == (0, 32) and len(model.classify(["", "cat"])) == 2


def test_words_that_begin_alike_are_ranked_by_the_token_in_which_they_differ(model, peer):
    logits = peer.network(peer.ids("cat dog"), labels=peer.ids("red cat")).logits[0, 1]
    expected = logits[peer.ids("cat bird")[0, :2]].log_softmax(0)[0].item()
    found = model.rank("cat", "dog", prompt="{query} {document}", words=("red cat", "red bird"))
    assert found == [pytest.approx(expected, abs=1e-4)]


def test_codet5s_labels_and_words_follow_its_start_token(tmp_path):
    families.write_model(tmp_path / "codet5", "codet5")
    model, peer = ipu_t5.load(tmp_path / "codet5", device="cpu"), Peer(tmp_path / "codet5")
    assert model.classify("dog", LABELS) == pytest.approx(peer.probabilities("dog", LABELS), rel=1e-3)
    yes, no = peer.ids("red"), peer.ids("blue")
    assert yes[0, 0] == no[0, 0] == peer.tokenizer.bos_token_id
    logits = peer.network(peer.ids("cat dog"), labels=yes).logits[0, 1]
    expected = logits[[yes[0, 1].item(), no[0, 1].item()]].log_softmax(0)[0].item()
    found = model.rank("cat", ["dog"], prompt="{query} {document}", words=("red", "blue"))
    assert found == [pytest.approx(expected, abs=1e-4)]


@pytest.mark.parametrize(
    "inputs, prompt, words",
    [
        ("Passage: {found} Q: {asked} red", "Passage: {document} Q: {query} red", ("Yes", "No")),
        ("{query} cat {found}", "{query} cat {document}", ("1", "0")),
    ],
)
def test_rank_uses_a_runs_prompt_and_words(tmp_path, pieces, inputs, prompt, words):
    rows = labelled([{**row, "query": row["asked"]} for row in PAIRS], words)
    model = ipu_t5.load(exported(tmp_path, pieces, rows, inputs), device="cpu")
    assert model.rank("dog", TEXTS) == model.rank("dog", TEXTS, prompt=prompt, words=words)


def test_a_given_length_cuts_the_document_and_keeps_the_prompts_end(tmp_path, pieces):
    folder = exported(
        tmp_path, pieces, labelled(PAIRS, LABELS[:2]), "{asked} {found}", sequence_length={"inputs": 6, "targets": 2}
    )
    model, settings = ipu_t5.load(folder, device="cpu"), {"prompt": "{query} {document} here", "words": ["red", "dog"]}
    long, short = model.rank("cat", ["blue " * 20, "blue " * 3], **settings)
    assert long == pytest.approx(short, abs=1e-5)
    with pytest.raises(UserError, match="isn't clear where a query and a document go"):
        model.rank("cat", TEXTS)
    with pytest.raises(UserError, match="cuts both to 2 tokens"):
        model.classify(PAIRS)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model: model.classify(TEXTS, "red"), "must be a list of texts"),
        (lambda model: model.classify(TEXTS, []), "must be a list of texts"),
        (lambda model: model.classify(TEXTS, [0, 1]), "must be a list of texts"),
        (lambda model: model.classify(TEXTS, ["red", " "]), "must be a list of texts"),
        (lambda model: model.classify(TEXTS, ["是", "否"]), "vocabulary spells them alike"),
        (lambda model: model.rank(["cat"], TEXTS), "query must be one text"),
        (lambda model: model.rank("cat", TEXTS), "trained on inputs of the form 'sings {text}'"),
        (lambda model: model.rank("cat", TEXTS, prompt="{a} {b}"), "must have the fields"),
        (lambda model: model.rank("cat", TEXTS, prompt="{query} {document}"), "isn't clear which word means relevant"),
        (lambda model: model.rank("cat", TEXTS, prompt="{query} {document}", words="no"), "words must be"),
        (lambda model: model.rank("cat", TEXTS, prompt="{query} {document}", words=["red"] * 2), "alike"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


def test_a_run_remembers_and_ranks_over_a_hundred_labels_but_not_a_long_tail(tmp_path, pieces):
    labels = sorted(" ".join(words) for words in itertools.product(tiny.WORDS, repeat=2))
    rows = [(f"{word} {label}", label) for label in labels for word in tiny.WORDS[:3]]
    data, run = ipu_t5.Dataset({"train": rows, "validation": rows[::60]}), tiny.model(tmp_path / "many", pieces)
    run.train(data, 1)
    found = ipu_t5.load(run.model_dir, device="cpu").classify([text for text, _ in rows[::60]])
    assert sorted(found[0]) == labels and len(labels) == 144
    run.eval(data, summary_dir=tmp_path / "eval", rank_labels=True)
    (outputs,) = (tmp_path / "eval").glob("*_outputs")
    assert outputs.read_text().splitlines() == [next(iter(each)) for each in found]

    tiny.model(tmp_path / "tail", pieces).train(ipu_t5.Dataset(rows[:330] + rows[330::3]), 1)
    with pytest.raises(UserError, match="no record of labels"):
        ipu_t5.load(tmp_path / "tail", device="cpu").classify("cat")


@pytest.mark.slow
@pytest.mark.pretrained
def test_rank_is_mono_t5s_formula_on_a_real_model():
    model, peer = ipu_t5.load("google/flan-t5-small", device="cpu"), Peer("google/flan-t5-small")
    query = "Who wrote Hamlet?"
    documents = ["Hamlet is a tragedy by William Shakespeare.", "A hamlet is a small village.", "It rained. " * 60]
    expected = [peer.mono_t5(f"Query: {query} Document: {document} Relevant:") for document in documents]
    assert model.rank(query, documents) == pytest.approx(expected, abs=1e-4)
    labels = ["literature", "weather", "weather forecast", "geography"]
    assert model.classify(documents[0], labels) == pytest.approx(peer.probabilities(documents[0], labels), rel=1e-3)
    np.testing.assert_allclose(model.embed(documents), peer.embeddings(documents), atol=1e-5)


def test_eval_refuses_labels_that_have_the_same_tokens(make_model):
    data = ipu_t5.Dataset({"validation": [("red", "猫"), ("blue", "狗")]}, metrics=["accuracy"])
    with pytest.raises(UserError, match=r"can't tell the labels '猫' and '狗' apart.*Give rank_labels"):
        make_model().eval(data, rank_labels=["猫", "狗"])
