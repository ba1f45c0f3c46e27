import pytest
import seqio
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ipu_t5
from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece, read_vocabulary
from ipu_t5.tokenizers.vocabulary import ByteVocabulary
from tests import seqio_tasks, tiny

texts = st.lists(st.sampled_from([*tiny.WORDS, " ", "\n", "<extra_id_3>", "</s>"]) | st.text(max_size=3)).map("".join)


@pytest.fixture(scope="module")
def vocabularies(pieces):
    return [(read_sentencepiece(pieces), seqio_tasks.t5_style(pieces)), (ByteVocabulary(), seqio.ByteVocabulary())]


@given(text=texts)
def test_text_is_encoded_and_decoded_as_by_seqio(vocabularies, text):
    for ours, theirs in vocabularies:
        ids = ours.encode(text)
        assert ids == list(theirs.encode(text))
        assert ours.decode([*ids, 500, 1]) == theirs.decode([*ids, 500, 1])


def test_sentinels_count_down_from_the_end(pieces):
    vocabulary = read_sentencepiece(pieces)
    assert vocabulary.sentinel_ids == list(range(vocabulary.size - 1, vocabulary.size - 101, -1))


def test_a_folder_with_only_tokenizer_json_works(make_model, task, tmp_path, pieces):
    folder = tmp_path / "exported"
    make_model("first").export(folder)
    (folder / "spiece.model").unlink()
    rebuilt, original = read_vocabulary(folder), read_sentencepiece(pieces)
    text = "ｒed  Łódź <extra_id_0> cat\tdog ?"  # noqa: RUF001
    assert rebuilt.agrees_with(original) and rebuilt.encode(text) == original.encode(text)
    model = make_model(model_spec=folder, vocabulary=None)
    assert model.train(task, 1)[0]["loss"] == make_model("first").train(task, 1)[0]["loss"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.export())
    assert tokenizer("red <extra_id_0> cat").input_ids == [*original.encode("red <extra_id_0> cat"), 1]


def test_one_task_serves_models_with_different_vocabularies(make_model):
    ipu_t5.add_task("shared", {"train": [("red cat", "Łódź")]})
    byt5 = ipu_t5.Architecture(**{**tiny.SIZES, "vocab_size": 384})
    by_bytes, by_pieces = make_model("bytes", byt5, vocabulary=seqio.ByteVocabulary()), make_model("pieces")
    assert by_bytes.train("shared", 1)[0]["tokens"] == 4 * (8 + 8)
    assert by_pieces.train("shared", 1)[0]["tokens"] == 4 * (3 + 2)
    folder = by_bytes.model_dir / "model.ckpt-1"
    assert transformers.AutoTokenizer.from_pretrained(folder)("Ł").input_ids == [
        *read_vocabulary(folder).encode("Ł"),
        1,
    ]


def test_a_bare_config_takes_the_tasks_vocabulary_and_keeps_it(make_model, pieces):
    no_sentinels = seqio.SentencePieceVocabulary(str(pieces))
    seqio_tasks.register("own", seqio_tasks.from_generator(tiny.pairs(9)), no_sentinels)
    model = make_model(vocabulary=None)
    model.train("own", 1)
    assert read_vocabulary(model.model_dir / "model.ckpt-1").size == no_sentinels.vocab_size
    assert len(make_model("with_sentinels").train("own", 1)) == 1


def test_a_vocabulary_that_cant_be_stored_must_be_given_again(make_model, task):
    unigrams = seqio.UnigramVocabulary(["</s>", *tiny.WORDS[:3]])
    with pytest.raises(ipu_t5.UserError, match="EOS at id 4, and the model's eos_token_id is 1"):
        make_model(vocabulary=seqio.PassThroughVocabulary(9, eos_id=4)).predict(["red"])
    folder = make_model("first", vocabulary=unigrams).export()
    with pytest.raises(ipu_t5.UserError, match=r"UnigramVocabulary.*Pass that as vocabulary"):
        make_model(model_spec=folder, vocabulary=None).predict(["red"])
    assert len(make_model(model_spec=folder, vocabulary=unigrams).score(["red"], ["blue"])[0]) == 1
