"""Each kind of run that release 0.1.0 wrote: its data, its settings, and what is asked of it.

`write_runs.py` ran this with the release's code, so it is also a program that must keep working. Paths are relative
to a folder that holds a copy of `data/`.
"""

import json
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Optional

import numpy as np
import torch

import ipu_t5
from ipu_t5 import schedules

ARCHITECTURE = {"vocab_size": 160, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_heads": 2, "num_layers": 1}
VOCABULARY = "data/pieces.model"
PRIVATE_SENTENCE = "ward seven gave patient 48213 insulin twice"  # Made up. Infilling's training saw it once.


class Kind(NamedTuple):
    """One kind of run: how it was trained, and the texts that its checkpoints are asked about."""

    task: Callable[[], Any]  # Registers it.
    settings: Mapping[str, Any]  # `Model`'s.
    step: int  # The latest checkpoint's.
    inputs: list
    targets: list
    attribute: Optional[str] = None
    same_batches: bool = True  # Whether the batches after `step` must be the release's.


def reviews():
    splits = {"train": "data/reviews.csv"}
    return ipu_t5.add_task("reviews", splits, inputs="sentiment: {text}", targets="label", validation_size=8)


def dishes():
    return ipu_t5.add_task("dishes", {"train": "data/dishes.tsv"})


def mixture():
    return ipu_t5.add_mixture("both", {reviews().name: 2, dishes().name: 1})


def prices():
    return ipu_t5.add_task("prices", {"train": "data/prices.jsonl"})


def tone():
    return ipu_t5.add_attribute_task("tone", {"train": {name: f"data/{name}.txt" for name in ("negative", "positive")}})


def seqio_task():
    import seqio
    import tensorflow as tf

    from ipu_t5.data.vocabularies import ModelsOwnVocabulary

    rows = [line.split("\t") for line in Path("data/dishes.tsv").read_text().splitlines()]
    columns = dict(zip(("inputs", "targets"), map(list, zip(*rows))))
    seqio.TaskRegistry.remove("seqio_dishes")
    return seqio.TaskRegistry.add(
        "seqio_dishes",
        seqio.FunctionDataSource(lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(columns), ["train"]),
        {name: seqio.Feature(ModelsOwnVocabulary()) for name in columns},
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
    )


# No dropout: its masks differ between releases of PyTorch.
_ALL = {"batch_size": 4, "dropout_rate": 0.0, "keep_checkpoint_max": 1}
_TEXTS = ["the soup was cold", "the pizza was great"]
_PROMPTS = [f"sentiment: {text}" for text in _TEXTS]

KINDS = {
    "plain": Kind(
        reviews,
        {
            **_ALL,
            "sequence_length": {"inputs": 24, "targets": 6},
            "optimizer": ipu_t5.AdamW(betas=(0.8, 0.99), weight_decay=0.01),
            "learning_rate_schedule": 0.03,
            "variable_filter": r"^(decoder|shared)\.",
            "seed": 3,
            "validation": ipu_t5.Validation(every=20),
        },
        step=140,
        inputs=_PROMPTS,
        targets=["negative", "positive"],
    ),
    "mixture": Kind(
        mixture,
        {
            **_ALL,
            "sequence_length": {"inputs": 32, "targets": 12},
            "pack": True,
            "optimizer": ipu_t5.Adafactor(min_dim_size_to_factor=8),
            "learning_rate_schedule": [0.1, schedules.LinearWarmup(80)],
        },
        step=70,
        inputs=[_PROMPTS[0], _TEXTS[1]],
        targets=["negative", "pizza"],
    ),
    "lora": Kind(
        dishes,
        {
            **_ALL,
            "sequence_length": 16,
            "lora": ipu_t5.LoRA(rank=2, alpha=4.0, targets=("q", "v", "wo")),
            "learning_rate_schedule": 0.03,
        },
        step=20,
        inputs=_TEXTS,
        targets=["soup", "pizza"],
    ),
    "repaired": Kind(
        prices,
        {
            **_ALL,
            "sequence_length": 16,
            "text_policy": ipu_t5.TextPolicy(repair_vocabulary=True),
            "learning_rate_schedule": 0.1,
        },
        step=40,
        inputs=_TEXTS,
        targets=["<5€", "{9€}"],
    ),
    "infilling": Kind(
        tone,
        {
            **_ALL,
            "batch_size": 8,
            "sequence_length": 40,
            "objective": ipu_t5.Infilling(),
            "optimizer": ipu_t5.AdamW(),
            "learning_rate_schedule": 0.02,
        },
        step=100,
        inputs=["the soup was cold", "the bread was stale"],
        targets=["negative", "positive"],
        attribute="positive",
        same_batches=False,  # The words that are masked depend on the stored counts.
    ),
    "cycle": Kind(
        tone,
        {
            **_ALL,
            "sequence_length": 40,
            "objective": ipu_t5.Cycle(cycle_weight=0.5, cut_cross_attention=True, attribute_embedding=True),
            "group_by_attribute": True,
            "learning_rate_schedule": 0.1,
        },
        step=30,
        inputs=["the soup was cold", "the bread was stale"],
        targets=["the soup was great", "the bread was fresh"],
        attribute="positive",
    ),
    "seqio_task": Kind(
        seqio_task,
        {**_ALL, "sequence_length": 16, "optimizer": ipu_t5.AdamW(), "learning_rate_schedule": 0.03},
        step=20,
        inputs=_TEXTS,
        targets=["soup", "pizza"],
        same_batches=False,  # How a plain seqio source is shuffled is free to change.
    ),
}


def open_run(name, **settings):
    return ipu_t5.Model(f"runs/{name}", estimator=ipu_t5.TorchEstimator("cpu", "float32"), **settings)


def scores(model, kind, step):
    return model.score(kind.inputs, kind.targets, checkpoint_steps=step)[0]


def predictions(model, kind, step):
    return model.predict(kind.inputs, checkpoint_steps=step, max_length=8, attribute=kind.attribute)


def resume(name, settings):
    """Makes two more steps, and returns their records and the scores that they lead to.

    Where the batches may differ, their gradients are clipped to nothing. AdamW's stored moments then decide the steps.
    """
    kind = KINDS[name]
    if not kind.same_batches:
        settings = {**settings, "optimizer": ipu_t5.AdamW(max_grad_norm=1e-12)}
    model = open_run(name, **settings)
    keys = ("step", "learning_rate", "loss", "tokens") if kind.same_batches else ("step", "learning_rate")
    steps = [{key: record[key] for key in keys} for record in model.train(kind.task(), kind.step + 2)]
    return {"steps": steps, "scores": scores(model, kind, kind.step + 2)}


TRAINER_RUN, TRAINER_STEP = "runs/trainer", 16
TRAINER_ARGUMENTS = {
    "learning_rate": 0.03,
    "max_steps": TRAINER_STEP + 2,
    "lr_scheduler_type": "constant",
    "fp32": True,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "use_cpu": True,
    "save_steps": TRAINER_STEP,
    "logging_steps": 1,
    "disable_tqdm": True,
    "report_to": [],
    "predict_with_generate": True,
    "generation_max_length": 4,
}


def trainer(model=None):
    """The `IPUSeq2SeqTrainer` of the release's run. By default its model has random weights."""
    import transformers

    from ipu_t5.trainer import IPUConfig, IPUSeq2SeqTrainer, IPUSeq2SeqTrainingArguments

    config = transformers.T5Config(**{**ARCHITECTURE, "vocab_size": 16}, dropout_rate=0.0, decoder_start_token_id=0)
    rows = map(json.loads, Path("data/tokens.jsonl").read_text().splitlines())
    dataset = [{name: torch.tensor(tokens) for name, tokens in row.items()} for row in rows]
    return IPUSeq2SeqTrainer(
        model=model or transformers.T5ForConditionalGeneration(config),
        ipu_config=IPUConfig(),
        args=IPUSeq2SeqTrainingArguments(TRAINER_RUN, **TRAINER_ARGUMENTS),
        train_dataset=dataset,
        eval_dataset=dataset[:4],
    )


def read_trainer_checkpoint():
    import transformers

    own = trainer(transformers.T5ForConditionalGeneration.from_pretrained(f"{TRAINER_RUN}/checkpoint-{TRAINER_STEP}"))
    result = own.predict(own.eval_dataset)
    return {"loss": result.metrics["test_loss"], "predictions": np.asarray(result.predictions).tolist()}


def resume_trainer():
    """The losses of the last two steps, and then that of evaluation."""
    own = trainer()
    own.train(resume_from_checkpoint=True)
    return [*[entry["loss"] for entry in own.state.log_history if "loss" in entry][-2:], own.evaluate()["eval_loss"]]
