"""Our network's outputs and Transformers', in one form."""

import torch

from ipu_t5.nn.features import flat_features
from ipu_t5.nn.layouts import flat_layouts


def our_logits(network, examples):
    features = flat_features(examples, network.architecture)
    layouts = flat_layouts(features["lengths"], torch.device("cpu"))
    with torch.no_grad():
        return network.eval()(features["encoder_input_tokens"], features["decoder_input_tokens"], *layouts)


def their_outputs(model, examples):
    return [model.eval()(torch.tensor(e.inputs)[None], labels=torch.tensor(e.targets)[None]) for e in examples]
