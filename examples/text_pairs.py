"""What the summarization and translation examples share: fine-tuning a sequence-to-sequence model on pairs of texts."""

import random
import sys
from dataclasses import dataclass
from typing import Optional

import numpy as np
import transformers

import ipu_t5
from ipu_t5.trainer import IPUSeq2SeqTrainer

LONGEST = 4096  # Tokens. A longer text needs a length to be given, to cut it or to allow it.


@dataclass
class TextArguments:
    train_file: str  # A table: CSV, TSV, JSON lines, Parquet or Excel.
    validation_file: str
    source_column: str
    target_column: str
    source_prefix: str
    model_name_or_path: str = "google-t5/t5-small"
    max_source_length: Optional[int] = None  # In tokens. By default, nothing is cut.
    max_target_length: Optional[int] = None
    max_train_samples: Optional[int] = None  # A seeded sample, since a file may be sorted.
    max_eval_samples: Optional[int] = None


def read_pairs(file, limit, data, seed):
    """Returns the sources, with their prefix, and the targets."""
    rows = zip(*(ipu_t5.read_texts(file, column) for column in (data.source_column, data.target_column)))
    pairs = [row for row in rows if any(text.strip() for text in row)]  # A blank row is no example.
    if not pairs:
        sys.exit(f"{file} has no examples.")
    if limit is not None and limit < len(pairs):
        pairs = random.Random(seed).sample(pairs, limit)
    return [data.source_prefix + source for source, _ in pairs], [target for _, target in pairs]


def longest(flag, tokenized):
    length = max(map(len, tokenized.input_ids))
    if length > LONGEST:
        sys.exit(f"A text has {length:,} tokens. Give --{flag}, to say how many to keep.")
    return length


def tokenized_rows(sources, targets, tokenizer, lengths):
    """Pads to fixed lengths, as an IPU needs. On a CPU or GPU, a T5 spends nothing on that padding."""
    fixed = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    inputs = tokenizer(sources, max_length=lengths[0], **fixed)
    outputs = tokenizer(text_target=targets, max_length=lengths[1], **fixed)
    columns = {**inputs, "labels": outputs.input_ids.masked_fill(outputs.attention_mask == 0, -100)}
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def fine_tune(data, args, metric):
    """`metric(references, outputs)` scores the generated texts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(data.model_name_or_path)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(data.model_name_or_path)
    sources, targets = read_pairs(data.train_file, data.max_train_samples, data, args.seed)
    held_out, references = read_pairs(data.validation_file, data.max_eval_samples, data, seed=0)
    lengths = (
        data.max_source_length or longest("max_source_length", tokenizer(sources + held_out)),
        data.max_target_length or longest("max_target_length", tokenizer(text_target=targets + references)),
    )

    def compute_metrics(result):
        tokens = np.where(result.predictions == -100, tokenizer.pad_token_id, result.predictions)
        return metric(references, tokenizer.batch_decode(tokens, skip_special_tokens=True))

    args.predict_with_generate = True
    args.generation_max_length = args.generation_max_length or lengths[1] + 1
    trainer = IPUSeq2SeqTrainer(
        model,
        args=args,
        data_collator=transformers.default_data_collator,
        train_dataset=tokenized_rows(sources, targets, tokenizer, lengths),
        eval_dataset=tokenized_rows(held_out, references, tokenizer, lengths),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)
    trainer.create_model_card()
