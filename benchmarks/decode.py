"""Decoding speed: ipu_t5 beside CTranslate2, and beside a C loop that only multiplies by the decoder's weights.

    pip install ctranslate2
    IPU_T5_DATA_DIR=... python benchmarks/decode.py

Each contestant loads its model, decodes a few texts, and is then timed from text to text. BENCHMARK_MODEL names another
model than t5-small, and IPU_T5_KERNELS=avx2 holds a newer processor to that path. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import functools
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Sequence

import contest
import corpora
import peer

SENTENCES = {"single": 24, "greedy": 192, "beam4": 96}  # "single" makes a call for each.
WORKS = ["single:float32", "single:int8", "greedy:float32", "greedy:int8", "beam4:float32"]
MAX_LENGTH = 512
BEAMS = {"greedy": 1, "beam4": 4, "single": 1, "mrpc": 1}
Translate = Callable[[Sequence[str]], "list[str]"]


def ipu_t5_model(precision: str, folder: str) -> Any:
    import ipu_t5

    return ipu_t5.Model(f"{folder}/run", peer.MODEL, estimator=ipu_t5.TorchEstimator(precision=precision))


def with_ipu_t5(beams: int, precision: str, folder: str, **_: Any) -> Translate:
    model = ipu_t5_model(precision, folder)
    return lambda texts: model.predict(texts, beam_size=beams)


@functools.lru_cache(maxsize=None)
def sentence_pieces() -> Any:
    import huggingface_hub
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(huggingface_hub.hf_hub_download(peer.MODEL, "spiece.model"))


def with_ctranslate2(beams: int, precision: str, batch: int, folder: str, threads: int) -> Translate:
    import ctranslate2

    pieces = sentence_pieces()
    translator = ctranslate2.Translator(f"{folder}/ct2", compute_type=precision, intra_threads=threads)

    def translate(texts: Sequence[str]) -> list[str]:
        tokens = [[*pieces.id_to_piece(pieces.encode(text)), "</s>"] for text in texts]
        results = translator.translate_batch(
            tokens, max_batch_size=batch, beam_size=beams, max_decoding_length=MAX_LENGTH
        )
        return [pieces.decode(result.hypotheses[0]) for result in results]

    return translate


def with_generate(beams: int, batch: int, **_: Any) -> Translate:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(peer.MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(peer.MODEL)

    def translate(texts: Sequence[str]) -> list[str]:
        order, outputs = sorted(range(len(texts)), key=lambda index: len(tokenizer.encode(texts[index]))), {}
        for start in range(0, len(order), batch):
            indices = order[start : start + batch]
            inputs = tokenizer([texts[index] for index in indices], padding=True, return_tensors="pt")
            ids = model.generate(**inputs, num_beams=beams, max_new_tokens=MAX_LENGTH, early_stopping=beams > 1)
            outputs.update(zip(indices, tokenizer.batch_decode(ids, skip_special_tokens=True)))
        return [outputs[index] for index in range(len(texts))]

    return translate


SYSTEMS = {"ipu_t5": with_ipu_t5, "CTranslate2": with_ctranslate2, "generate": with_generate}


def measure(work: str, system: str, round: int = 0, **settings: Any) -> None:
    import sacrebleu

    if (work, system) == ("mrpc", "ipu_t5"):  # The whole of `eval`: reading the Task, metrics and files too.
        model = ipu_t5_model(settings["precision"], settings["folder"])
        model.eval("glue_mrpc", max_examples=4)
        began = time.perf_counter()
        accuracy = model.eval("glue_mrpc")[0]["accuracy"]
        return contest.report(seconds=time.perf_counter() - began, quality=accuracy)

    texts, targets = map(list, zip(*(corpora.mrpc("dev") if work == "mrpc" else corpora.wmt()[: SENTENCES[work]])))
    translate = SYSTEMS[system](BEAMS[work], **settings)
    translate(texts[:4])
    began = time.perf_counter()
    outputs = [translate([text])[0] for text in texts] if work == "single" else translate(texts)
    seconds = time.perf_counter() - began
    accuracy = 100 * sum(map(str.__eq__, outputs, targets)) / len(targets)
    quality = accuracy if work == "mrpc" else sacrebleu.corpus_bleu(outputs, [targets]).score
    tokens = sum(len(ids) + 1 for ids in sentence_pieces().encode(outputs))
    return contest.report(seconds=seconds, quality=quality, tokens=tokens)


def entries_for(work: str, precision: str, arguments: argparse.Namespace, **shared: Any) -> dict[str, dict[str, Any]]:
    """Each peer gets the batch size that was fastest in a trial."""

    def entry(system: str, batches: Sequence[int]) -> dict[str, Any]:
        batches = [1] if work == "single" else batches
        trials = [{"work": work, "system": system, "precision": precision, "batch": b, **shared} for b in batches]
        return min(trials, key=lambda trial: contest.run(trial)["seconds"]) if trials[1:] else trials[0]

    entries = {"ipu_t5": entry("ipu_t5", [0]), "CTranslate2": entry("CTranslate2", arguments.batch)}
    if arguments.generate_batch and precision == "float32":
        entries["generate"] = entry("generate", arguments.generate_batch)
    return contest.with_checkout(entries, arguments.checkout)


def loop_milliseconds(precision: str, folder: str, threads: int) -> float:
    """The time of `weight_loop.c`, for as many weights as one token passes through in the decoder and the head."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(peer.MODEL)
    layer = 6 * config.num_heads * config.d_kv + (3 if config.is_gated_act else 2) * config.d_ff
    weights = config.d_model * (config.num_decoder_layers * layer + config.vocab_size)
    source, program = Path(__file__).with_name("weight_loop.c"), f"{folder}/weight_loop"
    subprocess.run(["cc", "-O3", "-march=native", "-ffast-math", "-fopenmp", source, "-o", program], check=True)
    command = [program, str(weights), "1" if precision == "int8" else "4", str(threads)]
    return 1000 * sorted(float(subprocess.check_output(command)) for _ in range(3))[1]


def main() -> None:
    import ctranslate2
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", default=WORKS, help=f"one of {', '.join(BEAMS)}, a colon, and a precision")
    parser.add_argument("--batch", nargs="+", type=int, default=[16, 32, 64, 128], help="sizes for CTranslate2 to try")
    parser.add_argument("--generate-batch", nargs="*", type=int, default=[], help="adds Transformers, with these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkout", help="another checkout of ipu_t5 to run beside this one")
    arguments = parser.parse_args()
    header = ("Seconds", "Speed against CTranslate2", "Tokens", "ms a token", "BLEU, or accuracy", "Peak GB")
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(peer.MODEL).convert(f"{folder}/ct2")
        shared = {"folder": folder, "threads": torch.get_num_threads()}
        for work, precision in (each.split(":") for each in arguments.work):
            entries = entries_for(work, precision, arguments, **shared)
            results = contest.take_turns(entries, arguments.rounds)
            rows = []
            for name, found in results.items():
                seconds, tokens, batch = (
                    contest.median(found, "seconds"),
                    found[0].get("tokens"),
                    entries[name]["batch"],
                )
                rows.append(
                    (
                        f"{name}, batch {batch}" if batch > 1 else name,
                        contest.spread(found, "seconds", ".2f"),
                        f"{contest.median(results['CTranslate2'], 'seconds') / seconds:.2f}",
                        *((str(tokens), f"{1000 * seconds / tokens:.2f}") if tokens else ("", "")),
                        f"{contest.median(found, 'quality'):.2f}",
                        contest.peak(found),
                    )
                )
            if work == "single":
                rows.append(("The C loop", "", "", "", f"{loop_milliseconds(precision, **shared):.2f}", "", ""))
            contest.print_table((f"{work}, {precision}", *header), rows)


if __name__ == "__main__":
    measure(**entry) if (entry := contest.my_entry()) else main()
