"""Fine-tunes T5 to translate, and reports BLEU.

python examples/translation.py --train_file train.jsonl --validation_file validation.jsonl --output_dir runs/german
"""

from dataclasses import dataclass

from text_pairs import TextArguments, fine_tune
from transformers import HfArgumentParser

from ipu_t5.metrics.text import corpus_bleu
from ipu_t5.metrics.tokenization import bleu_tokenizers
from ipu_t5.trainer import IPUSeq2SeqTrainingArguments


@dataclass
class Arguments(TextArguments):
    source_column: str = "en"
    target_column: str = "de"
    source_prefix: str = "translate English to German: "


def bleu(references, outputs):
    return {"bleu": corpus_bleu([references], outputs, bleu_tokenizers(references, "13a"))}


if __name__ == "__main__":
    fine_tune(*HfArgumentParser((Arguments, IPUSeq2SeqTrainingArguments)).parse_args_into_dataclasses(), bleu)
