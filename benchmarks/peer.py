"""Transformers' `Seq2SeqTrainer`, set up as its users would, for the benchmarks to run beside ipu_t5."""

from __future__ import annotations

import os
import time
from typing import Any, Sequence

MODEL = os.environ.get("BENCHMARK_MODEL", "google-t5/t5-small")
BATCH_SIZE = 32
LEARNING_RATE = 1e-3


def train(
    pairs: Sequence[tuple[str, str]], steps: int, folder: str, batches: Sequence[int] = (), **arguments: Any
) -> tuple[Any, Any, list[dict]]:
    """Returns the model, the tokenizer, and each step's real tokens and seconds.

    `batches` picks the steps from among those that the trainer's own sampler makes.
    """
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    pad = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    tokens: list[int] = []
    times: list[float] = []

    def collate(examples: list[dict]) -> Any:
        tokens.append(sum(len(example["input_ids"]) + len(example["labels"]) for example in examples))
        return pad(examples)

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    class Trainer(transformers.Seq2SeqTrainer):
        def _get_train_sampler(self, *given: Any) -> Any:
            sampler = super()._get_train_sampler(*given)
            order = list(sampler) if batches else []
            return [row for at in batches for row in order[at * BATCH_SIZE : (at + 1) * BATCH_SIZE]] or sampler

    Trainer(
        model,
        transformers.Seq2SeqTrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH_SIZE,
            optim="adafactor",
            learning_rate=LEARNING_RATE,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **arguments,
        ),
        data_collator=collate,
        train_dataset=[dict(tokenizer(source, text_target=target)) for source, target in pairs],
        callbacks=[Clock()],
    ).train()
    history = [{"tokens": count, "seconds": end - start} for count, start, end in zip(tokens, times, times[1:])]
    return model, tokenizer, history
