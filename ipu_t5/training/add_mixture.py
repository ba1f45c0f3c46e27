"""`add_mixture`: several Tasks as one, drawn by size, by temperature or by given rates."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ipu_t5.core.checks import check_float, checks_arguments
from ipu_t5.core.errors import UserError
from ipu_t5.data import registry
from ipu_t5.data.mixture import Mixture
from ipu_t5.training.open_tasks import TaskOrName, find_provider

if TYPE_CHECKING:
    import seqio


@registry.registers
@checks_arguments()
def add_mixture(
    name: str,
    tasks: Sequence[TaskOrName | tuple[TaskOrName, float]] | Mapping[TaskOrName, float],
    *,
    temperature: float = 1.0,
    maximum: float | None = None,
) -> seqio.Mixture:
    """Registers a `seqio.Mixture`, replacing any of that name, and returns it. It reads no data yet.

    A member's share of the examples is in proportion to min(weight, maximum) ** (1 / temperature). Its weight is the
    rate that it is given, or else the number of its training examples. As `add_task` does, it works without seqio too.

    Args:
        name: The name to give to `Model.train` and `Model.eval`.
        tasks: `Dataset`s, Tasks, Mixtures or names: a list, in which any may be a (member, rate) pair, or a dict of
            rates.
        temperature: Above 1, evens out the shares. `math.inf` makes them equal.
        maximum: Caps the weights, so that a huge Task can't crowd out the others.
    """
    if not isinstance(name, str) or not isinstance(tasks, (list, tuple, Mapping)) or not tasks:
        raise UserError("add_mixture takes a name and some Tasks, as in add_mixture('both', ['glue_rte', 'mine']).")
    if temperature != math.inf:
        check_float("temperature", temperature, minimum=0.1)
    if maximum is not None and not check_float("maximum", maximum):
        raise UserError("A maximum of 0 leaves nothing to draw. Raise it, or leave it out.")
    entries = map(_member_and_rate, tasks.items() if isinstance(tasks, Mapping) else tasks)
    members = [(find_provider(member), rate) for member, rate in entries]
    return Mixture(name, members, temperature, maximum, registry.latest)


def _member_and_rate(entry: Any) -> tuple[TaskOrName, float | None]:
    if not isinstance(entry, (list, tuple)):
        return entry, None
    if len(entry) != 2:
        raise UserError(f"A member of a mixture is a Task or a (Task, rate) pair, not {entry!r:.80}.")
    return entry[0], check_float(f"The rate of {getattr(entry[0], 'name', entry[0])!r}", entry[1])
