"""Fine-tunes ViT on images in `<data_dir>/{train,validation}/<label>/`. Needs the `image` extra.

python examples/image_classification.py --data_dir digits --output_dir runs/digits
"""

import functools
from dataclasses import dataclass
from typing import Optional

import torch
import transformers
from labelled_files import LabelledFiles, fine_tune
from PIL import Image, ImageOps

from ipu_t5.trainer import IPUTrainingArguments

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


@dataclass
class Arguments:
    data_dir: str
    model_name_or_path: str = "google/vit-base-patch16-224"
    image_size: Optional[int] = None  # A multiple of the patch size. Small images train much faster at a small size.


def read_image(processor, path):
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")  # Cameras store photos sideways, with a tag.
    return {"pixel_values": processor(upright, return_tensors="pt").pixel_values[0]}


def resized(model, size):
    """The same ViT for another size of image, with its position embeddings interpolated."""
    weights = model.state_dict()
    config = model.config
    tokens = torch.empty(1, 1 + (size // config.patch_size) ** 2, config.hidden_size)
    weights["vit.embeddings.position_embeddings"] = model.vit.embeddings.interpolate_pos_encoding(tokens, size, size)
    config.image_size = size
    model = type(model)(config)
    model.load_state_dict(weights)
    return model


def main():
    data, args = transformers.HfArgumentParser((Arguments, IPUTrainingArguments)).parse_args_into_dataclasses()
    transformers.set_seed(args.seed)
    size = {"size": {"height": data.image_size, "width": data.image_size}} if data.image_size else {}
    processor = transformers.AutoImageProcessor.from_pretrained(data.model_name_or_path, **size)
    read = functools.partial(read_image, processor)
    training = LabelledFiles(f"{data.data_dir}/train", SUFFIXES, read)
    validation = LabelledFiles(f"{data.data_dir}/validation", SUFFIXES, read, training.labels)
    model = transformers.ViTForImageClassification.from_pretrained(data.model_name_or_path, **training.head_settings())
    fine_tune(resized(model, data.image_size) if data.image_size else model, processor, training, validation, args)


if __name__ == "__main__":
    main()
