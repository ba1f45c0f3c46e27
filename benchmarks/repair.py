"""Vocabulary repair: t5-small learns to write braces, `<`, `Ł` and newlines, which T5's vocabulary lacks.

    python benchmarks/repair.py [--lora]

Nothing here is timed.
"""

from __future__ import annotations

import argparse
import random
import tempfile

import ipu_t5

CITIES = ["Łódź", "Paris", "Kraków", "Berlin", "Gdańsk", "Rome"]
STEPS, LORA_STEPS = 80, 200


def pair(city: str, variable: str, bound: int) -> tuple[str, str]:
    return f"to json: {city}, {variable} below {bound}", f'{{"city": "{city}",\n"rule": "{variable} < {bound}"}}'


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lora", action="store_true", help="train LoRA's default adapters, with AdamW at 0.003")
    lora = ipu_t5.LoRA() if parser.parse_args().lora else None
    shown = pair("Łódź", "x", 3)
    pairs = [pair(city, variable, bound) for city in CITIES for variable in "xyzn" for bound in range(40)]
    pairs.remove(shown)
    random.Random(0).shuffle(pairs)
    ipu_t5.add_task("to_json", {"train": pairs[49:], "validation": [shown, *pairs[:49]]})
    with tempfile.TemporaryDirectory() as folder:
        model = ipu_t5.Model(
            folder,
            "google-t5/t5-small",
            batch_size=8,
            sequence_length=48,
            learning_rate_schedule=0.003 if lora else 0.01,
            lora=lora,
        )
        model.train("to_json", LORA_STEPS if lora else STEPS)
        print(f"Held-out exact match: {model.eval('to_json')[0]['accuracy']:.0f}%")
        print(f"{shown[0]!r} -> {model.predict([shown[0]])[0]!r}")


if __name__ == "__main__":
    main()
