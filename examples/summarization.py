"""Fine-tunes T5 to summarize, and reports ROUGE.

python examples/summarization.py --train_file train.csv --validation_file validation.jsonl --output_dir runs/summaries
"""

from dataclasses import dataclass

import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from text_pairs import TextArguments, fine_tune
from transformers import HfArgumentParser

from ipu_t5 import metrics
from ipu_t5.trainer import IPUSeq2SeqTrainingArguments


@dataclass
class Arguments(TextArguments):
    source_column: str = "article"
    target_column: str = "highlights"
    source_prefix: str = "summarize: "


def rouge(references, outputs):
    names = ["rouge1", "rouge2", "rougeL"]
    found = metrics.rouge(references, outputs, names)
    if found.pop("rouge_tokenizer") != "ascii":  # rouge-score's tokenizer and stemmer know only English.
        return found
    scorer = RougeScorer(names, use_stemmer=True)
    scores = list(map(scorer.score, references, outputs))
    return {name: 100 * np.mean([score[name].fmeasure for score in scores]) for name in scores[0]}


if __name__ == "__main__":
    fine_tune(*HfArgumentParser((Arguments, IPUSeq2SeqTrainingArguments)).parse_args_into_dataclasses(), rouge)
