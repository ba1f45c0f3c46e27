"""The native kernels of each instruction set that this processor has, against PyTorch's path."""

import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from ipu_t5 import Architecture, UserError
from ipu_t5.decoding.kv_cache.paged import Feed, KVCache, Step
from ipu_t5.decoding.native_decoder import NativeDecoder
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.packed_network import PackedNetwork, int8_network
from ipu_t5.decoding.search import Prompt
from ipu_t5.decoding.torch_decoder import TorchDecoder
from ipu_t5.estimators.pytorch import inference_weights
from ipu_t5.models.t5 import T5
from ipu_t5.nn.kernels import native
from tests import tiny
from tests.fast_paths import LABELLED, predictor, talkative, tokens_of

SOURCES = native.LIBRARY.parent
KERNELS = native.available(Path(os.environ.get("TESTED_LIBRARY", native.LIBRARY)))
ODD = {"vocab_size": 301, "d_model": 131, "d_kv": 7, "d_ff": 259, "num_heads": 5, "num_layers": 1}
ARCHITECTURES = {
    "1.0": Architecture(vocab_size=256, d_model=128, d_kv=64, d_ff=512, num_heads=2, num_layers=2),
    "1.1, odd sizes": Architecture(**ODD, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "1.0, odd sizes": Architecture(**ODD, num_decoder_layers=2),
    "UMT5": dataclasses.replace(tiny.UMT5, relative_attention_num_buckets=8, relative_attention_max_distance=9),
    "UL2": dataclasses.replace(tiny.T5_1_1, feed_forward_proj="gated-silu", d_kv=130, num_heads=1),
    "gated ReLU": dataclasses.replace(tiny.T5_1_1, feed_forward_proj="gated-relu"),
    "exact GELU": dataclasses.replace(tiny.T5_1_0, feed_forward_proj="gelu"),
    "CAE": dataclasses.replace(tiny.T5_1_0, cut_cross_attention=True, attribute_embeddings=2),
    "smallest": Architecture(vocab_size=3, d_model=2, d_kv=1, d_ff=1, num_heads=1, num_layers=1),
}


def network_of(name):
    network, generator = T5.random(ARCHITECTURES[name], seed=0).eval().requires_grad_(False), torch.Generator()
    for key, parameter in network.named_parameters():
        if "norm" in key or "attribute" in key:  # They start as the identity, which would hide a mix-up.
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    if name.startswith("1.0"):  # As in a trained model, few neurons fire. The other layers stay dense.
        for stack in (network.encoder, network.decoder):
            wi = stack.blocks[0].feed_forward.wi.weight
            wi[torch.rand(len(wi), generator=generator) > 0.1] = 0
    return network


def logits_of(make_decoder, architecture, lengths=(70, 1, 13), drafts=(40, 0, 6), candidates=3):
    """The logits of a first step with drafts, and of a second in which two beams of each input go on."""
    decoder = make_decoder(KVCache(architecture, 99, torch.float32, torch.device("cpu")))
    texts = [np.random.default_rng(length).integers(architecture.vocab_size, size=length + 50) for length in lengths]
    tables = [decoder.cache.add(length, beams=2) for length in lengths]
    decoder.encode([Prompt(text[:n], attribute=n % 2) for text, n in zip(texts, lengths)], tables)
    outputs = [[0, *text[-50:][:count].tolist()] for text, count in zip(texts, drafts)]
    for table, output in zip(tables, outputs):
        decoder.cache.reserve(table, len(output) + 1)
    first = decoder.step(
        Step.of([Feed(table, [[0]], tokens[1:]) for table, tokens in zip(tables, outputs)]), candidates
    )
    first = first._replace(values=first.values.clone())
    for table, output in zip(tables, outputs):
        table.continue_from([0, 0], len(output))
    feeds = [Feed(table, [[*output, 1], [*output, 2]]) for table, output in zip(tables, outputs)]
    return first, decoder.step(Step.of(feeds), candidates)


def test_the_library_was_built():
    assert "portable" in KERNELS, "Install a C compiler with OpenMP, and then ipu_t5 again."


@pytest.mark.parametrize("is_int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_are_those_of_pytorch(name, is_int8):
    network = network_of(name)
    reference = int8_network(network) if is_int8 else network
    expected = logits_of(lambda cache: TorchDecoder(reference, cache, 2**20), network.architecture)
    tolerance = 2e-3 if is_int8 else 5e-5  # In int8, the kernels round activations to 16 bits.
    for kernels in KERNELS.values():
        packed = PackedNetwork(network, kernels, is_int8)
        found = logits_of(lambda cache, packed=packed: NativeDecoder(packed, cache), network.architecture)
        for ours, theirs in zip(found, expected):
            torch.testing.assert_close(ours.values, theirs.values, atol=tolerance, rtol=0)
            torch.testing.assert_close(ours.normalizers, theirs.normalizers, atol=tolerance, rtol=0)
            log_probs, ids = ours.values.log_softmax(1).sort(descending=True, stable=True)
            np.testing.assert_array_equal(ours.best_ids, ids[:, :3])
            np.testing.assert_allclose(ours.best_log_probs, log_probs[:, :3], atol=1e-5)


@pytest.mark.parametrize("is_int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("name", ["1.0", "1.1, odd sizes"])
def test_neighbours_drafts_and_threads_change_no_bit(name, is_int8, monkeypatch):
    network = network_of(name)
    for kernels in KERNELS.values():
        packed, found = PackedNetwork(network, kernels, is_int8), []
        for threads, lengths, drafts in [(1, (13,), (2,)), (3, (13, 70, 200), (40, 9, 45))]:
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            first, _ = logits_of(lambda cache, p=packed: NativeDecoder(p, cache), network.architecture, lengths, drafts)
            found.append((first.values[:3], first.normalizers[:3]))
        torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("candidates", [1, 64, 65, 1000])
def test_of_equal_logits_the_first_are_the_best(candidates):
    network = network_of("1.1, odd sizes")
    network.lm_head.weight[:] = 0
    packed = PackedNetwork(network, next(iter(KERNELS.values())), is_int8=False)
    _, found = logits_of(lambda cache: NativeDecoder(packed, cache), network.architecture, candidates=candidates)
    assert found.best_ids.shape == (6, min(candidates, 301))
    np.testing.assert_allclose(found.best_log_probs, -np.log(301), rtol=1e-6)
    assert candidates > 64 or found.best_ids[0].tolist() == list(range(candidates))


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_broken_weight_gives_no_score_and_no_crash(precision, broken):
    network = network_of("1.0")
    network.encoder.blocks[0].feed_forward.wi.weight[3, 3] = broken
    running = predictor(network, precision=precision)
    assert np.isnan(running.score(LABELLED)).all()
    for beams in (1, 3):
        ((output,),) = running.generate([Prompt(LABELLED[0].inputs)], SearchConfig(beams, max_length=3))
        assert np.isnan(output.score) and all(0 <= token < 256 for token in output.tokens)


def test_without_the_library_pytorch_runs_and_says_so_once(monkeypatch, tmp_path, said):
    (network, prompts), options = talkative(tiny.T5_1_1), SearchConfig(max_length=9)
    expected = [predictor(network, precision=each).generate(prompts, options) for each in ("float32", "int8")]
    available = native.available
    monkeypatch.setattr(native, "available", lambda: available(tmp_path / "missing.so"))
    found = [predictor(network, precision=each).generate(prompts, options) for each in ("float32", "int8")]
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected)) and found != expected
    assert said().count("native kernels weren't built") == 1


def test_kernels_that_give_wrong_results_are_passed_over(monkeypatch, said):
    sound = native.available()["portable"]
    monkeypatch.setattr(native, "available", lambda: {"wrong": sound._replace(panel=2 * sound.panel), "sound": sound})
    monkeypatch.delenv("IPU_T5_KERNELS", raising=False)
    predictor(network := network_of("1.0")).score(LABELLED)
    assert inference_weights._COPIES[network].network.kernels == sound and "Doing without native kernels" in said()


def test_kernels_that_the_processor_lacks_are_refused(monkeypatch):
    monkeypatch.setenv("IPU_T5_KERNELS", "sse9")
    with pytest.raises(UserError, match=r"IPU_T5_KERNELS is 'sse9'\. On this machine it can be .*portable, none"):
        predictor(network_of("smallest")).score(LABELLED)


# AVX-512's sizes of vector, panel and tile, in plain C, for processors that lack its instructions.
WIDE_VECTORS = [
    ("LANES 4", "LANES 16"),
    ("TILE_ROWS 6", "TILE_ROWS 12"),
    ("return (x[0] + x[2]) + (x[1] + x[3]);", "float s = 0; for (int i = 0; i < LANES; i++) s += x[i]; return s;"),
]


@pytest.mark.slow
@pytest.mark.parametrize("edits", [[], WIDE_VECTORS], ids=["as shipped", "wide vectors"])
def test_address_sanitizer_finds_no_fault(edits, tmp_path, run_python):
    sources = shutil.copytree(SOURCES, tmp_path / "csrc", ignore=shutil.ignore_patterns("*.so"))
    text = (sources / "portable.c").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (sources / "portable.c").write_text(text)
    flags = ["-O1", "-g", "-fsanitize=address", "-fopenmp", "-fPIC", "-shared", "-Wno-psabi"]
    flags.append("--param=asan-instrumentation-with-call-threshold=0")  # Inline checks are slow to compile.
    subprocess.run(["gcc", *flags, *sources.glob("*.c"), "-lm", "-o", tmp_path / "libt5.so"], check=True)
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")  # The sanitizer wraps C++'s exceptions, which torch throws.
    ]
    script = f"""
from tests.decoding import test_native_decoder as tests
import pytest
assert tests.KERNELS["portable"].panel == {32 if edits else 8}
for is_int8 in (False, True):
    for name in tests.ARCHITECTURES:
        tests.test_logits_are_those_of_pytorch(name, is_int8)
    tests.test_neighbours_drafts_and_threads_change_no_bit("1.1, odd sizes", is_int8, pytest.MonkeyPatch())
tests.test_of_equal_logits_the_first_are_the_best(64)
from tests.nn import test_training_kernels
test_training_kernels.test_a_product_in_any_layout("portable", (103, 515, 131))
test_training_kernels.test_a_step_is_pytorchs_with_the_same_dropout("portable", "UMT5", pytest.MonkeyPatch())
print("done")
"""
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    assert run_python("-c", script, TESTED_LIBRARY=str(tmp_path / "libt5.so"), **environment).stdout == "done\n"
