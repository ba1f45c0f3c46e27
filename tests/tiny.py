"""Tiny models and data for tests."""

import io
import random

import numpy as np
import sentencepiece

import ipu_t5
from ipu_t5.core.batch import Example

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "Łódź"]
SIZES = {"vocab_size": 192, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 3, "num_layers": 2}
T5_1_0 = ipu_t5.Architecture(**SIZES)
T5_1_1 = ipu_t5.Architecture(**SIZES, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
UMT5 = ipu_t5.Architecture(**SIZES, feed_forward_proj="gated-gelu", tie_word_embeddings=False, model_type="umt5")
EOS_ID = T5_1_0.eos_token_id
BYTES = ipu_t5.Architecture(**{**SIZES, "vocab_size": 384, "num_layers": 1}, dropout_rate=0)


def pairs(count, seed=0):
    """Sentences of uneven length, each with its first few words as the target."""
    generator = random.Random(seed)
    sentences = [generator.choices(WORDS, k=generator.randint(2, 7)) for _ in range(count)]
    return [(" ".join(words), " ".join(words[: (len(words) + 1) // 3])) for words in sentences]


def write_pieces(path, words=WORDS):
    """Trains a SentencePiece model in which each word is one piece."""
    generator = random.Random(0)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(generator.choices(words, k=6)) for _ in range(400)),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    return path


def example(inputs, targets, seed=0):
    """Random tokens of these lengths, EOS included."""
    generator = np.random.default_rng([seed, inputs, targets])
    return Example(*(np.append(generator.integers(3, 150, length - 1), EOS_ID) for length in (inputs, targets)))


def model(folder, pieces, model_spec=T5_1_0, **settings):
    """A tiny float32 `Model` on the CPU."""
    defaults = {"batch_size": 4, "sequence_length": 16, "estimator": ipu_t5.TorchEstimator("cpu", "float32")}
    return ipu_t5.Model(folder, model_spec, **{"vocabulary": pieces, **defaults, **settings})
