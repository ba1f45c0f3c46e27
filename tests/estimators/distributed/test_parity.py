"""Each way of dividing the work gives one process's losses, weights and optimizer state."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import ipu_t5
from ipu_t5.nn.lora import LoRA
from tests.estimators.distributed.cases import CAE, TIED, UMT5, UNTIED, Case
from tests.estimators.distributed.launch import launch, needs_new_torch, results

pytestmark = [pytest.mark.slow, needs_new_torch]

LAYOUTS = {
    "replicas": {"replicas": 4},
    "shards": {"shards": 4, "micro_batch_size": 1},  # So that the processes have different numbers of passes.
    "stages": {"stages": 4},
    "replicas x shards": {"replicas": 2, "shards": 2, "micro_batch_size": 1, "recompute": True},
    "shards x stages": {"shards": 2, "stages": 2},
    "replicas x stages": {"replicas": 2, "layers_per_stage": [3, 1]},
}
CLIPPED = {"eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "no_decay": ("layer_norm.weight",)}
MOMENTUM = ipu_t5.Adafactor(beta1=0.9, min_dim_size_to_factor=18, weight_decay=5.0, max_grad_norm=0.5)
MIXED = LAYOUTS["shards x stages"]
ADAPTED = {"optimizer": ipu_t5.AdamW(**CLIPPED), "lora": LoRA(rank=3, targets=["q", "EncDecAttention.v", "wo"])}
CASES = {
    **{f"{name}, tied": Case(layout, TIED) for name, layout in LAYOUTS.items()},
    # SGD, unlike the others, shows a gradient that is off by a constant factor.
    **{f"{name}, untied": Case(layout, UNTIED, ipu_t5.SGD(momentum=0.9)) for name, layout in LAYOUTS.items()},
    "stages without layers": Case({"layers_per_stage": [0, 1, 3, 0]}, variable_filter="shared|relative"),
    "clipped AdamW": Case({**MIXED, "recompute": True}, optimizer=ipu_t5.AdamW(**CLIPPED)),
    "clipped LAMB": Case(LAYOUTS["replicas x shards"], optimizer=ipu_t5.LAMB(**CLIPPED)),
    "frozen shards": Case(MIXED, variable_filter=r"^decoder\.block\.1"),
    **{f"{name}, CAE-T5": Case(LAYOUTS[name], CAE) for name in ("replicas x shards", "stages", "replicas x stages")},
    **{f"{name}, LoRA": Case(LAYOUTS[name], **ADAPTED) for name in ("replicas", "stages", "replicas x shards")},
    **{f"{name}, UMT5": Case(LAYOUTS[name], UMT5) for name in ("replicas x shards", "stages", "shards x stages")},
    "UMT5 with LoRA": Case(MIXED, UMT5, **ADAPTED),
    "LoRA with new rows": Case(MIXED, then={"shards": 4}, new_ids=range(140, 143), defer=False, **ADAPTED),
    "LoRA with longer tables": Case(MIXED, UNTIED, new_ids=range(120, 199), **ADAPTED),
    "LoRA, changing layout": Case(MIXED, UNTIED, then={"shards": 4}, defer=False, **ADAPTED),
    "LoRA in the last stage": Case({"stages": 4}, optimizer=ipu_t5.SGD(0.9), lora=LoRA(targets="decoder.block.1.*")),
    "a change of layout": Case(MIXED, UNTIED, MOMENTUM, then={"shards": 4}, defer=False),
}
ROUNDED = {
    "bfloat16": Case(MIXED, optimizer=ipu_t5.SGD(), precision="bfloat16"),
    "bfloat16, flat": Case({"shards": 4}, optimizer=ipu_t5.SGD(), precision="bfloat16"),
    "bfloat16, LoRA": Case({"shards": 4}, optimizer=ipu_t5.SGD(), precision="bfloat16", lora=LoRA(3, 3)),
    "float16": Case(MIXED, optimizer=ipu_t5.SGD(), precision="float16"),
}


def run_cases(folder):
    def count_weights(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        found["held"][name] = sum(weight.untyped_storage().nbytes() // 4 for weight in weights)

    found = {"held": {}}
    register_optimizer_step_post_hook(count_weights)
    for name, case in {**CASES, **ROUNDED}.items():
        found[name] = case.distributed()
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    imports = ["torch.distributed.fsdp", "torch.distributed.pipelining", "torch._dynamo"]
    return results(launch(tmp_path_factory.mktemp("parity"), (run_cases, 4), imports=imports)[0])


def test_four_processes_match_one(ranks):
    """One test, so that pytest's workers don't each launch the processes."""
    for held in (found["held"] for found in ranks):
        assert held["shards, tied"] < 0.28 * held["replicas, tied"]  # A quarter, with rows rounded up.
    for name, case in CASES.items():
        expected = case.alone()
        assert expected["slots"]
        for found in ranks:
            torch.testing.assert_close(found[name], expected, rtol=2e-4, atol=2e-6, msg=f"{name}: {{}}".format)
    for name, case in ROUNDED.items():
        expected = case.alone()
        for found in ranks:
            assert found[name]["losses"] == pytest.approx(expected["losses"], rel=5e-3), name
            assert found[name]["scale"] == expected["scale"], name
            torch.testing.assert_close(found[name]["weights"], expected["weights"], rtol=0, atol=2e-3)
