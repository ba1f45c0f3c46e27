"""Families with other special ids and tokenizers, on two processes, against one and against Transformers."""

import pytest
import transformers

import ipu_t5
from tests.estimators.distributed.cases import spread_over
from tests.estimators.distributed.launch import launch, needs_new_torch, results
from tests.model.test_families import INPUTS, PAIRS, TARGETS, TOKENIZERS, their_results
from tests.models import families as networks
from tests.tokenizers import families as tokenizers

pytestmark = [pytest.mark.slow, needs_new_torch]

CASES = {"CodeT5": ({"stages": 2}, None), "MADLAD-400": ({"shards": 2}, ipu_t5.LoRA(4, targets="all-linear"))}


def run(folder, family, name, estimator):
    settings = {"optimizer": ipu_t5.SGD(), "learning_rate_schedule": 0.05, "batch_size": 2, "sequence_length": 24}
    model = ipu_t5.Model(
        folder / name / family, folder / family, estimator=estimator, lora=CASES[family][1], pack=True, **settings
    )
    losses = [record["loss"] for record in model.train(ipu_t5.Dataset(PAIRS * 4), 3)]
    return losses, model.predict(INPUTS, max_length=6), model.score(INPUTS, TARGETS)[0], model.export()


def on_two(folder):
    return {family: run(folder, family, "spread", spread_over(**layout)) for family, (layout, _) in CASES.items()}


def test_they_train_decode_score_and_export(tmp_path):
    for family in CASES:
        networks.save_model(family, tokenizers.write_folder(tmp_path / family, TOKENIZERS[family], "both"))
    ranks = results(launch(tmp_path, (on_two, 2))[0])
    for family in CASES:
        losses, texts, scores, export = ranks[0][family]
        alone = run(tmp_path, family, "alone", ipu_t5.TorchEstimator("cpu", "float32"))
        assert ranks[1][family] == ranks[0][family]
        assert (losses, texts) == (pytest.approx(alone[0], rel=1e-4), alone[1])
        theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(export)
        assert scores == their_results(theirs, transformers.AutoTokenizer.from_pretrained(export))[1]
