"""`predict` and `score`, on tiny models."""

import numpy as np
import pytest

from ipu_t5.tokenizers.vocabulary import SentencePieceVocabulary
from tests import tiny


def test_blank_lines_keep_their_place(trained, tmp_path):
    (tmp_path / "in.txt").write_bytes("\ufeffŁódź cat\r\n\r\n  \r\n red\u2028dog \r\n".encode())
    outputs = trained.predict(tmp_path / "in.txt", tmp_path / "new" / "out")
    assert outputs == [*trained.predict(["Łódź cat"]), "", "", *trained.predict(["red\u2028dog"])]
    assert outputs[0] and outputs[3]
    assert (tmp_path / "new" / "out-60").read_bytes().decode() == "".join(f"{output}\n" for output in outputs)
    assert trained.predict([]) == []


def test_each_text_is_tokenized_once(trained, monkeypatch):
    seen, encode, lengths = [], SentencePieceVocabulary.encode, SentencePieceVocabulary.lengths
    monkeypatch.setattr(SentencePieceVocabulary, "encode", lambda own, text: seen.append(text) or encode(own, text))
    monkeypatch.setattr(
        SentencePieceVocabulary, "lengths", lambda own, texts: seen.extend(texts) or lengths(own, texts)
    )
    trained.predict(["red cat dog"])
    trained.score(["blue bird"], ["red cat"])
    assert [seen.count(text) for text in ("red cat dog", "blue bird", "red cat")] == [1, 1, 1]


def test_several_checkpoints_write_a_file_each(trained, tmp_path):
    assert trained.predict(["red cat"], tmp_path / "out", "all") == trained.predict(["red cat"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out-0", "out-60"]


def test_n_best_and_scores(trained):
    best, blank = trained.predict(["red cat dog", ""], beam_size=4, n_best=3, return_scores=True)
    assert [len(best), len(blank)] == [3, 3]
    assert best[0].score > best[1].score > best[2].score
    assert trained.predict(["red cat dog"], beam_size=4, n_best=3) == [[prediction.text for prediction in best]]
    (greedy,) = trained.predict(["red cat dog"], return_scores=True)
    assert trained.score(["red cat dog"], [greedy.text])[0] == pytest.approx([greedy.score], abs=1e-4)


def test_sampling_is_seeded_and_doesnt_linger(trained):
    texts = ["red cat dog bird"] * 20
    greedy = trained.predict(texts)
    samples = trained.predict(texts, temperature=1.5, seed=1)
    assert len(set(samples)) > 1
    assert samples == trained.predict(texts, temperature=1.5, seed=1) != trained.predict(texts, temperature=1.5, seed=2)
    assert trained.predict(texts) == greedy


def test_outputs_that_hit_the_cap_and_inputs_that_are_cut_are_counted(make_model, capsys):
    model = make_model(sequence_length={"inputs": 4, "targets": 3})
    model.predict(["red", "red cat dog bird blue"])
    said = capsys.readouterr().err
    assert "2 of 2 outputs hit the length cap of 3" in said
    assert "1 of 2 inputs are cut to 4 tokens" in said
    assert model.score(["red cat dog bird blue"], ["red"]) == model.score(["red cat dog"], ["red"])


def test_score_pairs_inputs_with_targets(trained, tmp_path):
    def one(source, target):
        return trained.score([source], [target])[0][0]

    scores, targets = trained.score(["red cat", "dog"], ["red", "cat", "dog", "red cat"], scores_file=tmp_path / "s")
    expected = [one("red cat", "red"), one("red cat", "cat"), one("dog", "dog"), one("dog", "red cat")]
    assert scores == pytest.approx(expected, abs=1e-4)
    assert (tmp_path / "s.targets").read_text().splitlines() == targets == ["red", "cat", "dog", "red cat"]
    assert (tmp_path / "s.lengths").read_text().split() == ["2", "2", "2", "3"]
    assert np.loadtxt(tmp_path / "s.scores") == pytest.approx(scores, rel=1e-5)
    assert trained.score(["red cat", "dog"], ["dog"])[1] == ["dog", "dog"]


def test_score_of_a_task_is_the_score_of_its_texts(trained, task):
    scores, targets = trained.score(mixture_or_task_name=task)
    sources, expected_targets = zip(*tiny.pairs(12, seed=1))
    assert targets == list(expected_targets)
    assert scores == pytest.approx(trained.score(sources, expected_targets)[0], abs=1e-4)
