"""Writes a small data set for the image or the audio example.

python examples/make_data.py digits FOLDER   Handwritten digits (Alpaydin and Kaynak, 1998), from scikit-learn.
python examples/make_data.py words FOLDER    Words spoken by espeak-ng. Validation has voices that training lacks.
"""

import argparse
import itertools
import random
import shutil
import subprocess
import sys
from pathlib import Path

WORDS = ("yes", "no", "up", "down", "left", "right", "stop", "go")
VOICES = {"train": ("m1", "m2", "m3", "m4", "m5", "f1", "f2", "f3"), "validation": ("m6", "m7", "f4", "f5")}
ACCENTS = ("en-us", "en-gb", "en-gb-scotland")


def new_file(*parts):
    path = Path(*map(str, parts))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_digits(folder):
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for rank, index in enumerate(random.Random(0).sample(range(len(digits.images)), 900)):
        pixels = (digits.images[index] * 255 / 16).astype("uint8")
        split = "train" if rank < 600 else "validation"
        Image.fromarray(pixels).save(new_file(folder, split, digits.target[index], f"{index}.png"))


def write_words(folder):
    if not shutil.which("espeak-ng"):
        sys.exit("This needs the espeak-ng program. On Debian or Ubuntu: apt install espeak-ng")
    draw = random.Random(0).randint
    for split, voices in VOICES.items():
        for word, accent, name in itertools.product(WORDS, ACCENTS, voices):
            voice = f"{accent}+{name}"
            manner = ["-v", voice, "-s", str(draw(140, 200)), "-p", str(draw(30, 70))]
            subprocess.run(
                ["espeak-ng", *manner, "-w", new_file(folder, split, word, f"{voice}.wav"), word], check=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["digits", "words"])
    parser.add_argument("folder")
    options = parser.parse_args()
    {"digits": write_digits, "words": write_words}[options.kind](options.folder)
