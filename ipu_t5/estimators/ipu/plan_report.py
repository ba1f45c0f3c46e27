"""What `Model.plan` says for IPUs: the plans for training and inference, a verdict on each, and any remedies."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping

from ipu_t5.core.errors import DeviceError, UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.meta_tensors import meta_copy
from ipu_t5.estimators.interface import PlanRequest, Workload
from ipu_t5.estimators.ipu.remedies import LENGTHS, LORA, Changes, find_remedies, spell
from ipu_t5.estimators.planning.plan import MAX_IPUS, Plan, megabytes, reserved_ipus
from ipu_t5.models.costs import ModelProfile, profile_of
from ipu_t5.models.lora_adapters import merged, with_lora
from ipu_t5.nn.lora import LoRA

# With some changes to the estimator: the plan for training a workload, and then any for inference on a profile.
MakePlans = Callable[[Changes, Workload, ModelProfile], Iterator[Plan]]


def plan_report(request: PlanRequest, settings: Mapping[str, Any], make_plans: MakePlans) -> str:
    """The report, for people to read. If a plan is far over an IPU's memory, it is raised as a `DeviceError`.

    Args:
        request: The run to plan.
        settings: The estimator's and its config's, by gin key.
        make_plans: Plans with changes to those settings.
    """
    variants = _Variants(request, make_plans)
    plans = list(variants.plans({}))
    inputs, targets = request.lengths
    rows = f"in float{8 * plans[0].costs.weight_bytes}, with inputs of {inputs:,} tokens and targets of {targets:,}"
    tables = [f"The plan for {purpose} {rows}:\n{plan}" for purpose, plan in zip(("training", "inference"), plans)]
    verdicts = [plan.verdict() for plan in plans]
    if not all(plan.fits for plan in plans):
        verdicts += _remedy_lines(variants, {**settings, LORA: request.network.lora, LENGTHS: request.lengths})
    verdicts.append("These are estimates. Only Poplar's compiler can tell whether a model fits.")
    report = "\n\n".join([*tables, "\n".join(verdicts)])
    if any(plan.is_far_over for plan in plans):
        raise DeviceError(f"This layout is far over an IPU's memory.\n\n{report}")
    return report


def _remedy_lines(variants: _Variants, settings: Mapping[str, Any]) -> list[str]:
    remedies = find_remedies(settings, variants.fits)
    if not remedies:
        return [
            f"Nothing that the planner tried fits, up to {MAX_IPUS} IPUs with LoRA and short rows. Use a smaller model."
        ]
    lines = ["Each of these changes has been planned, and should fit:"]
    for changes in remedies:
        plans = list(variants.plans(changes))
        ipus = max(reserved_ipus(plan.ipus_per_replica * plan.replicas) for plan in plans)
        fullest = max(max(plan.memory) for plan in plans)
        lines.append(
            f"  {megabytes(fullest)} on the fullest of {ipus} {'IPUs' if ipus > 1 else 'IPU'}: {spell(changes)}"
        )
    return lines


class _Variants:
    """The plans for a request, as it is or with some settings changed."""

    def __init__(self, request: PlanRequest, make_plans: MakePlans):
        self._make_plans = make_plans
        self._request = request
        self._merged = merged(request.network)  # Inference has no adapters.
        self._workload = functools.lru_cache(None)(self._make_workload)
        # A workload freezes its network's parameters, so this one mustn't share them.
        self._with_lora = functools.lru_cache(None)(lambda lora: with_lora(meta_copy(request.network), lora))

    def plans(self, changes: Changes) -> Iterator[Plan]:
        lengths = changes.get(LENGTHS, self._request.lengths)
        workload = self._workload(changes.get(LORA), lengths)
        return self._make_plans(changes, workload, profile_of(self._merged, lengths))

    def fits(self, changes: Changes) -> bool:
        try:
            return all(plan.fits for plan in self.plans(changes))
        except UserError:  # The changes don't agree with another setting.
            return False

    def _make_workload(self, new_lora: LoRA | None, lengths: Lengths) -> Workload:
        return self._request.workload(self._with_lora(new_lora) if new_lora else self._request.network, lengths)
