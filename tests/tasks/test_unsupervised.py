import random
import types

import numpy as np
import pytest
import sentencepiece

import ipu_t5
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data import passages
from ipu_t5.data.add_task import add_unsupervised_task
from ipu_t5.data.seqio import span_denoising
from ipu_t5.data.seqio.reading import prepare_task, read_task
from ipu_t5.data.seqio.task import count_examples
from ipu_t5.data.vocabularies import to_seqio
from ipu_t5.tokenizers.vocabulary import ModelProto, SentencePieceVocabulary
from tests import tiny

FIRST = 1000  # Numbered tokens start past every sentinel.


@pytest.fixture
def vocabulary(pieces):
    """Pieces follow the sentinels, as after a repair, so that counting down from the size would be wrong."""
    model = ModelProto.FromString(SentencePieceVocabulary(pieces.read_bytes()).serialized)
    model.pieces.add(piece="{", type=ModelProto.SentencePiece.USER_DEFINED)
    return SentencePieceVocabulary(model.SerializeToString())


@pytest.fixture
def book(tmp_path):
    generator, path = random.Random(0), tmp_path / "book.txt"
    path.write_bytes("".join(" ".join(generator.choices(tiny.WORDS, k=10)) + "\r\n" for _ in range(300)).encode())
    return path


def corrupt(objective, vocabulary, tokens, inputs=512, targets=512, **settings):
    documents = tf.data.Dataset.from_tensors({"targets": tf.range(FIRST, FIRST + tokens)})
    if objective is not span_denoising.prefix_lm:
        settings["output_features"] = {"targets": types.SimpleNamespace(vocabulary=to_seqio(vocabulary))}
    with seqio.map_seed_manager(0):
        dataset = objective(documents, {"inputs": inputs, "targets": targets}, **settings)
    return [(row["inputs"].tolist(), row["targets"].tolist()) for row in dataset.as_numpy_iterator()]


def words(tokens):
    return [token for token in tokens if token >= FIRST]


def test_span_corruption_has_t5s_shape_and_loses_nothing(vocabulary):
    assert span_denoising.random_spans_helper(512, 0.15, 3) == (568, 114)
    examples, restored = corrupt(span_denoising.span_corruption, vocabulary, 568 * 5 + 2), []
    assert [(len(inputs), len(targets)) for inputs, targets in examples] == [(511, 113)] * 5 + [(2, 2)]
    for inputs, targets in examples:
        spans = {}
        for token in targets:
            span = spans.setdefault(token, []) if token < FIRST else [*spans.values()][-1]
            span += words([token])
        assert list(spans) == vocabulary.sentinel_ids[: len(spans)] and all(spans.values())
        assert inputs[0] >= FIRST > inputs[-1]
        restored += [each for token in inputs for each in spans.get(token, [token])]
    assert restored == list(range(FIRST, FIRST + 568 * 5 + 2))
    assert vocabulary.decode(examples[0][1][:1]) == "<extra_id_0>"
    assert len({tuple(token < FIRST for token in inputs) for inputs, _ in examples}) == 6


def test_iid_denoising_hides_its_share(vocabulary):
    examples = corrupt(span_denoising.iid_denoising, vocabulary, 10_000, inputs=101)
    assert sorted(token for pair in examples for side in pair for token in words(side)) == [*range(FIRST, 11_000)]
    assert sum(len(words(targets)) for _, targets in examples) == pytest.approx(1500, abs=110)  # Three sigmas.
    assert max(len(inputs) for inputs, _ in examples) <= 100


def test_prefix_lm_cuts_anywhere(vocabulary):
    examples = corrupt(span_denoising.prefix_lm, vocabulary, 1000, inputs=6)
    assert [token for inputs, targets in examples for token in inputs + targets] == [*range(FIRST, 2000)]
    assert {len(inputs) for inputs, _ in examples} == {1, 2, 3, 4}


def test_lengths_and_vocabularies_that_cannot_work_are_refused(vocabulary, pieces):
    with pytest.raises(ipu_t5.UserError, match="'inputs': 512, 'targets': 114"):
        corrupt(span_denoising.span_corruption, vocabulary, 9, targets=113)
    with pytest.raises(ipu_t5.UserError, match="about 130 spans, and the vocabulary has 100 sentinels"):
        corrupt(span_denoising.iid_denoising, vocabulary, 9, inputs=1024)
    with pytest.raises(ipu_t5.UserError, match="needs sentinels"):
        corrupt(span_denoising.span_corruption, SentencePieceVocabulary(pieces.read_bytes(), 0), 9)


@pytest.mark.parametrize("text", ["a few words\r\n" * 400, "paragraph\n\n" * 400, "漢字" * 2000, "x"], ids=range(4))
def test_passages_cover_the_text_and_split_no_character(text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "empty.txt").touch()
    source = add_unsupervised_task("text", {"train": tmp_path}).source
    found = [row["targets"].decode() for row in source.get_dataset(shuffle=False).as_numpy_iterator()]
    assert "".join(found) == text.replace("\r", "") and max(map(len, found)) <= 512


def test_a_gutenberg_licence_is_left_out(tmp_path):
    mark = "*** {} OF THIS PROJECT GUTENBERG EBOOK A ***\r\n"
    text = f"Title\r\n{mark.format('START')}The story.\r\n{mark.format('END')}Licence".encode()
    (tmp_path / "a.txt").write_bytes(text)
    assert [text[each.start : each.stop] for each in passages.find_passages([tmp_path / "a.txt"])] == [
        b"The story.\r\n"
    ]


def test_held_out_passages_are_never_trained_on(book):
    whole = add_unsupervised_task("whole", {"train": book}).source.passages("train")
    source = add_unsupervised_task("split", {"train": f"{book.parent}/*.txt"}, validation_fraction=0.1).source
    assert sorted(source.passages("train") + source.passages("validation")) == whole
    assert len(source.passages("validation")) == round(len(whole) / 10)


def test_noise_is_seeded_and_the_size_is_estimated(book, vocabulary):
    task = prepare_task(add_unsupervised_task("book", {"train": book}), vocabulary)
    lengths = {"inputs": 48, "targets": 48}

    def read(seed):
        dataset = read_task(task, "train", lengths, shuffle=False, seed=seed)
        return [row["targets"].tolist() for row in dataset.as_numpy_iterator()]

    first = read(1)
    assert first == read(1) != read(2)
    assert count_examples(task, "train", lengths) == pytest.approx(len(first), rel=0.05)


def test_the_loss_is_for_each_token(book, make_model):
    add_unsupervised_task("book", {"validation": book}, objective="prefix_lm", noise_density=0.001)
    model = make_model(sequence_length=32)
    scores, targets = model.score(mixture_or_task_name="book")
    tokens = 2 * len(targets)  # So little noise leaves one token, and EOS.
    assert model.eval("book")[0]["loss"] == pytest.approx(-sum(scores) / tokens)


@pytest.mark.slow
def test_a_resumed_run_sees_the_same_noise(book, make_model):
    add_unsupervised_task("book", {"train": book})
    straight = make_model("straight").train("book", 4)
    make_model().train("book", 2)
    assert [row["loss"] for row in make_model().train("book", 4)] == [row["loss"] for row in straight[2:]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\ncaf\xe9\n", "line 3 isn't UTF-8"),
        ("a\nb".encode("utf-16-le"), "line 1: a zero byte"),
        (None, "no file"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    task = add_unsupervised_task("bad", {"train": tmp_path / "a.txt"})
    with pytest.raises(ipu_t5.UserError, match=message):
        task.source.get_dataset()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "span_coruption"}, "Did you mean 'span_corruption'"),
        ({"noise_density": 15}, "noise_density must be"),
        ({"objective": "prefix_lm", "noise_density": 0.6}, "at most half"),
        ({"objective": "prefix_lm", "mean_noise_span_length": 3}, "has no spans"),
        ({"validation_fraction": 0.1}, "makes 'validation'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ipu_t5.UserError, match=message):
        add_unsupervised_task("bad", {"train": "a.txt", "validation": "b.txt"}, **settings)


@pytest.mark.slow
def test_pretraining_on_books_lowers_the_validation_loss(data_dir, make_model, tmp_path):
    lines = (data_dir / "text/sherlock_holmes.txt").read_text(encoding="utf-8").splitlines()[:1000]
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    with (tmp_path / "books.model").open("wb") as file:
        options = {"vocab_size": 92, "model_type": "bpe", "num_threads": 1, "minloglevel": 2, **ids}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    settings = {"batch_size": 16, "sequence_length": 32, "learning_rate_schedule": 0.03, "save_checkpoints_steps": 30}
    model = make_model(vocabulary=tmp_path / "books.model", **settings)
    model.train("text_span_corruption", 60)
    losses = [row["loss"] for row in model.eval("text_span_corruption", "all", max_examples=200)]
    assert len(losses) == 3 and all(np.diff(losses) < 0)
    assert losses[-1] < np.log(92) - 1  # Well under guessing among the pieces.
