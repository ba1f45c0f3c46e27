"""The scheduler, its KV cache and drafts, on each decoder, against Transformers and against searches that run alone."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from ipu_t5 import TorchEstimator, UserError
from ipu_t5.checkpoints.weights import write_network
from ipu_t5.core.lengths import Lengths
from ipu_t5.decoding.drafts import InputDrafter
from ipu_t5.decoding.kv_cache.paged import KVCache
from ipu_t5.decoding.logits import Logits
from ipu_t5.decoding.native_decoder import NativeDecoder
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.packed_network import PackedNetwork
from ipu_t5.decoding.scheduler import Scheduler
from ipu_t5.decoding.search import Prompt, start_search
from ipu_t5.decoding.torch_decoder import TorchDecoder
from ipu_t5.nn.kernels import native
from tests import tiny
from tests.fast_paths import SEARCHES, WIDE_HEADS, generate_as_on_a_gpu, predictor, talkative, tokens_of
from tests.tiny import EOS_ID

NO_GRAPHS = SimpleNamespace(record=lambda step: None, clear=lambda: None)  # Steps are padded all the same.
DECODERS = {
    "native": lambda network, cache: NativeDecoder(PackedNetwork(network, native.candidates()[0], False), cache),
    "torch": lambda network, cache: TorchDecoder(network, cache, 2**20),
    "padded": lambda network, cache: TorchDecoder(network, cache, 2**16, NO_GRAPHS),
}


def cache_for(network, pages=200):
    return KVCache(network.architecture, pages, torch.float32, torch.device("cpu"))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    network, prompts = talkative(WIDE_HEADS)
    write_network(folder := tmp_path_factory.mktemp("peer"), network, max_length=70)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    return (
        network,
        prompts,
        lambda p, **options: theirs.generate(torch.tensor(p.inputs)[None], **options)[0, 1:].tolist(),
    )


def test_greedy_outputs_are_those_of_transformers(peer, monkeypatch):
    network, prompts, generate = peer
    expected, options = [[generate(prompt)] for prompt in prompts], SearchConfig(max_length=70)
    assert max(len(tokens) for (tokens,) in expected) > 32
    assert tokens_of(generate_as_on_a_gpu(network, prompts, options)) == expected
    for kernels in [*native.available(), "none"]:
        monkeypatch.setenv("IPU_T5_KERNELS", kernels)
        assert tokens_of(predictor(network).generate(prompts, options)) == expected


@pytest.mark.parametrize("beams", [1, 3])
def test_transformers_logits_processors_have_their_meaning(peer, beams):
    network, prompts, generate = peer
    processors = [transformers.RepetitionPenaltyLogitsProcessor(1.3), transformers.NoRepeatNGramLogitsProcessor(2)]
    options = SearchConfig(beams, alpha=1.0, max_length=12, as_transformers=True)
    found = predictor(network).generate([prompt._replace(processors=processors) for prompt in prompts[3:]], options)
    settings = {"num_beams": beams, "max_new_tokens": 12, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    assert tokens_of(found) == [[generate(prompt, **settings)] for prompt in prompts[3:]]
    assert tokens_of(found) != tokens_of(predictor(network).generate(prompts[3:], options))


@pytest.mark.parametrize("decoder", DECODERS)
def test_searches_of_any_kind_join_leave_and_are_put_off_without_changing_each_other(decoder):
    network, prompts = talkative(tiny.T5_1_1)
    kinds = [*SEARCHES, {"draft": "input"}, {"temperature": 0.7, "top_p": 0.9}]
    jobs = [
        (prompt._replace(prefix=[7, 8, 9][: index % 4]), SearchConfig(max_length=20 + index, **kinds[index % 5]))
        for index, prompt in enumerate(prompts * 2)
    ]
    expected = [predictor(network).generate([prompt], options)[0] for prompt, options in jobs]

    running, encoded = DECODERS[decoder](network, cache_for(network, pages=26)), []
    encode, running.encode = running.encode, lambda prompts, tables: (encoded.extend(prompts), encode(prompts, tables))
    scheduler, generator = Scheduler(running, max_rows=12), random.Random(0)
    searches = [start_search(*job, network.architecture) for job in jobs]
    abandoned = [start_search(*jobs[0], network.architecture) for _ in range(2)]
    scheduler.add(abandoned[0])
    scheduler.step()
    scheduler.add(abandoned[1])
    for search in abandoned:
        scheduler.remove(search)
    assert scheduler.step() == []
    for search in searches:
        scheduler.add(search)
        for _ in range(generator.randrange(3)):
            scheduler.step()
    list(scheduler.run([]))

    assert len(encoded) > 1 + len(searches)  # Some gave up their slots, and were encoded again.
    assert running.cache.free_pages == 26
    for search, alone in zip(searches, expected):
        # The native kernels agree to the bit.
        assert search.finished == [(ids, x if decoder == "native" else pytest.approx(x, abs=1e-3)) for ids, x in alone]


def test_a_runaway_output_holds_up_no_other():
    network, prompts = talkative(tiny.T5_1_1)

    def never_ends(beams, scores):
        return scores.index_fill(1, torch.tensor([EOS_ID]), -torch.inf)

    jobs = [(prompts[0]._replace(processors=[never_ends]), 200), *((prompt, 3) for prompt in prompts * 4)]
    searches = [start_search(prompt, SearchConfig(max_length=cap), network.architecture) for prompt, cap in jobs]
    ended = list(Scheduler(DECODERS["native"](network, cache_for(network)), max_rows=2).run(searches))
    assert ended == [*searches[1:], searches[0]] and len(searches[0].finished[0].tokens) == 200


def test_outputs_that_all_reach_the_cap_keep_to_the_memory_limit(monkeypatch):
    network, options = talkative(dataclasses.replace(tiny.T5_1_1, num_layers=1))[0], SearchConfig(max_length=130)
    network.lm_head.weight[EOS_ID] = 0
    prompts, limit = [Prompt(tiny.example(3, 1, seed).inputs) for seed in range(6)], 200_000
    expected, caches, done, make = predictor(network).generate(prompts, options), [], [], KVCache.__init__
    monkeypatch.setattr(KVCache, "__init__", lambda self, *sizes: (make(self, *sizes), caches.append(self))[0])
    frugal = TorchEstimator("cpu", "float32", memory_gb=limit / 2**30).predictor(network, Lengths(64, 64))
    assert frugal.generate(prompts, options, done.append) == expected and sum(done) == len(prompts)
    assert limit / 4 < 4 * sum(cache.entries.numel() for cache in caches) <= 0.6 * limit


@pytest.mark.parametrize("recorder", [None, NO_GRAPHS], ids=["ragged", "padded"])
@pytest.mark.parametrize("is_cae", [False, True])
def test_pytorch_divides_a_step_that_would_pass_its_memory(recorder, is_cae):
    changes = {"cut_cross_attention": True, "attribute_embeddings": 2} if is_cae else {}
    network, prompts = talkative(dataclasses.replace(tiny.UMT5, **changes))
    prompts = [p._replace(prefix=range(5, 25), attribute=p.seed % 2) for p in prompts[3:]]
    options, passes = SearchConfig(beam_size=3, n_best=3, max_length=4), []
    expected = predictor(network).generate(prompts, options)
    network.decoder.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    searches = [start_search(prompt, options, network.architecture) for prompt in prompts]
    list(Scheduler(TorchDecoder(network, cache_for(network), 2**16, recorder), max_rows=9).run(searches))
    assert [s.finished for s in searches] == [[(ids, pytest.approx(x, abs=1e-4)) for ids, x in e] for e in expected]
    assert max(passes) <= 8  # Of the first step's 63 tokens.


def test_forced_drafts_keep_to_the_memory_limit(monkeypatch):
    network, rows, step = talkative(tiny.T5_1_1)[0], [], NativeDecoder.step
    monkeypatch.setattr(InputDrafter, "propose", lambda self, output, limit: [5] * limit)
    monkeypatch.setattr(NativeDecoder, "step", lambda self, s, n: (rows.append(len(s.outputs)), step(self, s, n))[1])
    frugal = TorchEstimator("cpu", "float32", memory_gb=300_000 / 2**30).predictor(network, Lengths(64, 64))
    frugal.generate([Prompt(np.array([5, EOS_ID]))] * 20, SearchConfig(max_length=10, draft="input"))
    assert 9 < max(rows) <= 300_000 / 4 / (12 * network.architecture.vocab_size)


class Recital:
    """A decoder that writes `output`, whatever the input, and notes the tokens of each step."""

    cheap_rows = 12

    def __init__(self, output):
        self.cache, self.output, self.steps = KVCache(tiny.T5_1_0, 99, torch.float32, torch.device("cpu")), output, []

    def encode(self, prompts, tables):
        pass

    def step(self, step, candidates):
        self.steps.append(len(step.tokens))
        tokens = torch.tensor(self.output)[step.spans[step.outputs, 0].clip(max=len(self.output) - 1).tolist()]
        return Logits.of(torch.nn.functional.one_hot(tokens, 200).float(), candidates)


def recite(inputs, output, count=1, **options):
    decoder, options = Recital(output), SearchConfig(**{"max_length": 50, **options})
    searches = [start_search(Prompt(np.array(inputs)), options, tiny.T5_1_0) for _ in range(count)]
    for search in Scheduler(decoder, max_rows=16).run(searches):
        assert search.finished[0].tokens == output[: options.max_length]
    return decoder.steps


def test_drafts_are_made_while_an_output_copies_and_a_step_has_room():
    inputs = [*range(10, 40), EOS_ID]
    edited, translated = [*range(12, 20), 99, *range(25, 40), EOS_ID], [*range(50, 60), 15, *range(60, 70), EOS_ID]
    assert len(recite(inputs, edited)) == 5 and len(recite(inputs, edited, draft="none")) == len(edited)
    assert recite(inputs, edited, max_length=5) == [1, 4]
    assert recite(inputs, translated) == [1] * len(translated)
    assert max(recite(inputs, translated, draft="input")) > 1
    assert recite(inputs, edited, count=12) == [12] * len(edited)


def test_a_draft_continues_the_longest_match_and_of_equals_the_last():
    drafter = InputDrafter([5, 6, 7, 8, 6, 7, 9, 1])
    assert [drafter.propose(output, 2) for output in ([5, 6, 7], [4, 6, 7], [4], [])] == [[8, 6], [9, 1], (), ()]


def test_only_greedy_decoding_takes_drafts():
    with pytest.raises(UserError, match="Only greedy decoding takes drafts"):
        SearchConfig(beam_size=2, draft="input")
