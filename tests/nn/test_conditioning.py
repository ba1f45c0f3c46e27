"""CAE-T5's changes to the network, against the same sums done around Transformers' stacks."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5.checkpoints import weights
from ipu_t5.core import meta_tensors
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.losses import SummedLoss
from ipu_t5.models.resizing import with_cae_changes
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import fixed_row_features, flat_features
from tests import tiny
from tests.estimators.ipu import runs
from tests.fast_paths import generate_as_on_a_gpu
from tests.tiny import EOS_ID

CHANGES = {
    "cut": {"cut_cross_attention": True},
    "attributes": {"attribute_embeddings": 3},
    "both": {"cut_cross_attention": True, "attribute_embeddings": 3},
}
EXAMPLES = [
    dataclasses.replace(tiny.example(*lengths), attribute=index % 3, prefix=np.array([7, 8][: index % 3], int))
    for index, lengths in enumerate([(5, 3), (1, 1), (9, 4), (4, 2), (12, 5), (3, 3), (7, 2)])
]
PROMPTS = [Prompt(e.inputs, [7, 8][: index % 2], index, e.attribute) for index, e in enumerate(EXAMPLES)]
SEARCHES = [
    SearchConfig(max_length=5),
    SearchConfig(3, max_length=5, n_best=2),
    SearchConfig(1, 0.7, max_length=5, n_best=2),
]


def variant(name):
    """As if trained: the attributes matter, and outputs end at different lengths."""
    network = with_cae_changes(runs.network(tiny.T5_1_1, seed=3), **CHANGES[name])
    network.lm_head.weight.data[EOS_ID] *= 3
    generator = torch.Generator().manual_seed(0)
    for module in (*network.encoder.conditioning_modules, *network.decoder.conditioning_modules):
        for parameter in module.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return network.eval()


def reference_loss(theirs, added, example):
    """`added` holds the weights that Transformers' model lacks."""

    def embed(stack, tokens):
        x = theirs.shared(torch.tensor(tokens))
        if f"{stack}.attribute_embedding.table" not in added:
            return x
        row = added[f"{stack}.attribute_embedding.table"][example.attribute]
        return torch.cat([x, row.expand_as(x)], 1) @ added[f"{stack}.attribute_embedding.projection"].T

    memory = theirs.encoder(inputs_embeds=embed("encoder", example.inputs)[None]).last_hidden_state
    x = embed("decoder", [0, *example.prefix, *example.targets[:-1]])
    if "decoder.bottleneck.weight" in added:
        x = x + added["decoder.bottleneck.weight"] @ memory[0, 0] + added["decoder.bottleneck.bias"]
        memory = None  # Transformers then skips cross-attention.
    hidden = theirs.decoder(inputs_embeds=x[None], encoder_hidden_states=memory, use_cache=False).last_hidden_state
    logits = theirs.lm_head(hidden[0, len(example.prefix) :])
    return torch.nn.functional.cross_entropy(logits, torch.tensor(example.targets), reduction="sum")


@pytest.mark.parametrize("name", CHANGES)
def test_loss_and_gradients_match_transformers_in_both_layouts(name, tmp_path):
    network, plain = variant(name), runs.network(tiny.T5_1_1, seed=3)
    plain.lm_head = network.lm_head
    weights.write_network(tmp_path, plain, max_length=8)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).eval()
    shared = dict(theirs.named_parameters())
    added = {key: p.detach().clone().requires_grad_() for key, p in network.named_parameters() if key not in shared}
    expected = sum(reference_loss(theirs, added, example) for example in EXAMPLES)
    expected.backward()

    config, rows = network.architecture, [EXAMPLES[:3], [], EXAMPLES[3:]]
    for features in (flat_features(EXAMPLES, config), fixed_row_features(rows, Lengths(26, 18), config)):
        network.zero_grad()
        loss = SummedLoss(network)(**features)
        loss.backward()
        torch.testing.assert_close(loss, expected)
        for key, parameter in network.named_parameters():
            torch.testing.assert_close(parameter.grad, {**shared, **added}[key].grad, atol=2e-4, rtol=1e-4)


def test_attribute_embeddings_start_by_changing_nothing():
    plain = runs.network().eval()
    ours, theirs = (
        runs.cpu().predictor(network, runs.LENGTHS).score(EXAMPLES)
        for network in (with_cae_changes(plain, attribute_embeddings=3), plain)
    )
    assert ours == pytest.approx(theirs, rel=1e-6)


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.usefixtures("poptorch")
def test_every_cache_decodes_what_a_whole_pass_scores(name):
    network = variant(name)
    cpu = runs.cpu().predictor(network, runs.LENGTHS)
    replicas = 2 if name == "attributes" else 1  # With two, the encoder's output is an input, not a buffer.
    ipu = runs.ipu(layers_per_ipu=[1, 2, 1], inference_replication_factor=replicas).predictor(network, runs.LENGTHS)
    assert ipu.score(EXAMPLES) == pytest.approx(cpu.score(EXAMPLES), rel=1e-5)
    for options in SEARCHES if name == "both" else SEARCHES[1:2]:
        options = dataclasses.replace(options, alpha=0.0)
        found, on_ipu = cpu.generate(PROMPTS, options), ipu.generate(PROMPTS, options)
        written = [
            Example(prompt.inputs, np.array(tokens), None, np.array(prompt.prefix, int), prompt.attribute)
            for prompt, best in zip(PROMPTS, found)
            for tokens, _ in best
        ]
        assert [score for best in found for _, score in best] == pytest.approx(cpu.score(written), rel=1e-4)

        for ours, theirs in zip(on_ipu + generate_as_on_a_gpu(network, PROMPTS, options), found + found):
            assert [(tokens, pytest.approx(score, rel=1e-4)) for tokens, score in ours] == theirs


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("float16", 2e-2)])
@pytest.mark.usefixtures("poptorch")
def test_an_ipu_trains_as_the_cpu(precision, tolerance):
    ours, theirs = variant("both"), variant("both")
    records, _ = runs.train(runs.ipu(precision, layers_per_ipu=[1, 1, 1, 1]), ours, range(2), ipu_t5.SGD())
    expected, _ = runs.train(runs.cpu(), theirs, range(2), ipu_t5.SGD())
    assert runs.losses(records) == pytest.approx(runs.losses(expected), rel=tolerance)
    torch.testing.assert_close(runs.weights(ours), runs.weights(theirs), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["cut", "attributes"])
def test_checkpoints_and_exports_load_here_and_never_in_transformers(name, make_model, task, tmp_path):
    model = make_model(model_spec=dataclasses.replace(tiny.T5_1_0, **CHANGES[name]))
    model.train(task, 2)
    expected = model.score(["red cat"], ["red"])
    for folder in (model.model_dir / "model.ckpt-2", model.export(tmp_path / "export")):
        assert make_model("reader", folder).score(["red cat"], ["red"]) == expected
        with pytest.raises(ValueError, match="cae_t5"):
            transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        with pytest.raises(OSError, match=r"model\.safetensors"):
            transformers.T5ForConditionalGeneration.from_pretrained(folder)


def test_a_plain_config_names_no_change():
    assert not {"cut_cross_attention", "attribute_embeddings", "variant_of"} & set(tiny.T5_1_0.to_config())
    changed = dataclasses.replace(tiny.T5_1_1, model_type="mt5", **CHANGES["both"])
    assert ipu_t5.Architecture.from_config(json.loads(json.dumps(changed.to_config()))) == changed


def test_deferred_weights_are_drawn_and_changed_like_whole_ones():
    architecture = dataclasses.replace(tiny.T5_1_0, **CHANGES["both"])
    for make in (
        lambda defer: weights.random_network(architecture, 0, defer),
        lambda defer: with_cae_changes(weights.random_network(tiny.T5_1_0, 0, defer), **CHANGES["both"], seed=1),
    ):
        deferred = make(True)
        assert all(parameter.is_meta for parameter in deferred.parameters())
        meta_tensors.materialize(deferred)
        assert deferred.lm_head.weight is deferred.shared.weight
        torch.testing.assert_close(deferred.state_dict(), make(False).state_dict(), rtol=0, atol=0)


def test_refusals():
    network = variant("both")
    assert with_cae_changes(network, **CHANGES["both"]) is network
    for change in ({"cut_cross_attention": False}, {"attribute_embeddings": 2}):
        with pytest.raises(ipu_t5.UserError, match="can't become"):
            with_cae_changes(network, **change)
    with pytest.raises(ipu_t5.UserError, match="attribute_embeddings"):
        with_cae_changes(T5.random(tiny.T5_1_0, 0), attribute_embeddings=-1)
    with pytest.raises(ipu_t5.UserError, match="Use 0 to 2, not 3"):
        runs.cpu().predictor(network, runs.LENGTHS).generate([PROMPTS[0]._replace(attribute=3)], SEARCHES[0])
    with pytest.raises(ipu_t5.UserError, match="index"):
        runs.workload(network).fixed_rows(Batch([[dataclasses.replace(EXAMPLES[0], attribute=-1)]]))
