"""A run's stages, and the gin files that repeat them.

A stage is a stretch of steps that one call could make. A call begins a new one if anything that decides the weights
has changed, such as the Task, a setting, or the total that the schedule is planned for.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Sequence

from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.config.gin_files import HEADER
from ipu_t5.core.atomic_files import atomic_write
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log

_STAGES_FILE = ".stages.json"  # The gin files are the user's to edit, so the run keeps its own record of them.
_STEPS_BINDING = re.compile(r"^(Model\.(train\.|finetune\.finetune_)steps = )(\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class EarlierStages:
    """What an operative config says of the stages before its own. Only gin makes one.

    Attributes:
        calls: For each stage its command, the name of its gin file, and its last step.
        obstacle: Why the run can't be repeated, if it can't, as a clause.
    """

    calls: Sequence[tuple[str, str, int]] = ()
    obstacle: str | None = None

    def to_make(self, run: CheckpointManager) -> list[tuple[str, str, int]]:
        """The calls that a run has yet to make. It refuses if they wouldn't give the same weights."""
        calls = [call for call in self.calls if all(saved.step < call[2] for saved in run.checkpoints())]
        if calls and self.obstacle:
            raise self.refusal(f"It can't be repeated exactly, because {self.obstacle}.")
        return calls

    def refusal(self, reason: str) -> UserError:
        stages = ", ".join(f"{file} up to step {last_step}" for _, file, last_step in self.calls)
        return UserError(
            f"This operative config is the last stage of a run that had {len(self.calls) + 1} stages. {reason} "
            f"To go stage by stage, train into one folder with each of the files beside it ({stages}), and then with "
            "it. To use its settings alone, delete its lines that name EarlierStages."
        )


@dataclass(frozen=True)
class Stage:
    """One stage of a run.

    Attributes:
        method: "train" or "finetune".
        bindings: The gin text that makes it.
        total: The step that its call trained toward.
        uses_total: Whether its learning rates may depend on that.
        settings: A hash of all that decides its weights, apart from the data and the total.
        task: A hash of how the bindings name its data.
        data: A hash of that data.
        first_step: The step that it began at.
        text: Its gin file as last written, by which an edit shows.
    """

    method: str
    bindings: str
    total: int
    uses_total: bool = True
    settings: str = ""
    task: str = ""
    data: str = ""
    first_step: int = 0
    text: str = ""

    def goes_on_from(self, other: Stage) -> bool:
        is_same = (self.settings, self.data) == (other.settings, other.data)
        return is_same and (self.total == other.total or not self.uses_total)


def write_stages(path: Path, stage: Stage, run_first_step: int) -> None:
    """Writes the operative config at `path` for a call that makes `stage`, and a file for each stage before it."""
    record = path.with_name(_STAGES_FILE)
    saved = _read_stages(record)
    written = {each.text for each in saved}
    stages = [each for each in saved if each.first_step < stage.first_step]
    if not stages and stage.first_step > run_first_step:
        stages = [_unrecorded_stage(path, run_first_step)]
    if stages and stage.goes_on_from(stages[-1]):
        stage = dataclasses.replace(stage, first_step=stages.pop().first_step)
    stages.append(stage)

    last_steps = [*(each.first_step for each in stages[1:]), stage.total]
    paths = [*(path.with_suffix(f".stage-{number}.gin") for number in range(1, len(stages))), path]
    calls = [(each.method, file.name, step) for each, file, step in zip(stages, paths, last_steps)]
    obstacle = _obstacle(stages, last_steps)
    for index, (each, file) in enumerate(zip(stages, paths)):
        earlier = EarlierStages(calls[:index], obstacle if file == path else None)
        stages[index] = dataclasses.replace(each, text=_gin_text(each, file.name, last_steps[index], earlier))
        _replace_file(file, stages[index].text, written, was_recorded=bool(saved) and file == path)
    atomic_write(record, [json.dumps(list(map(dataclasses.asdict, stages)), indent=2).encode()])


def _read_stages(record: Path) -> list[Stage]:
    try:
        return [Stage(**each) for each in json.loads(record.read_bytes())]
    except (FileNotFoundError, ValueError, TypeError):  # The run can go on without it.
        return []


def _unrecorded_stage(path: Path, first_step: int) -> Stage:
    """The steps that a run made with no record of its stages, as far as its operative config describes them."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    steps = _STEPS_BINDING.search(text)
    if not steps or "EarlierStages." in text:
        return Stage("train", "", total=0, first_step=first_step)
    bindings = text.partition("\n")[2].strip() if text.startswith(HEADER) else text
    if steps[2] == "train.":
        return Stage("train", bindings, int(steps[3]), first_step=first_step)
    return Stage("finetune", bindings, first_step + int(steps[3]), first_step=first_step)


def _obstacle(stages: Sequence[Stage], last_steps: Sequence[int]) -> str | None:
    """Why these stages' files wouldn't make the same weights again, or None if they would."""
    for number, (stage, last_step) in enumerate(zip(stages[:-1], last_steps), start=1):
        if not stage.bindings:
            return f"the settings of its first {last_step} steps are lost"
        if stage.uses_total and stage.total != last_step:
            return f"stage {number} ended at step {last_step}, with a schedule that was planned for {stage.total}"
        if any(later.task == stage.task and later.data != stage.data for later in stages[number:]):
            return f"the data of stage {number} was changed or moved afterwards"
    return None


def _gin_text(stage: Stage, name: str, last_step: int, earlier: EarlierStages) -> str:
    if not stage.bindings:
        return "# The settings of this stage are lost.\nModel.train.steps = %gin.REQUIRED\n"
    head = [f"{HEADER} {stage.method} --gin_file {name} --model_dir <a new folder>"]
    if earlier.obstacle:
        head += [
            "# That command refuses, and says why, unless the folder has been trained through the stages before.",
            f"EarlierStages.obstacle = {earlier.obstacle!r}",
        ]
    if earlier.calls:
        head += [
            "# This is a later stage of the run. These come first, each as a command, a gin file and a last step.",
            f"EarlierStages.calls = {earlier.calls!r}",
        ]
        if "\nModel.validation = " not in stage.bindings:  # Otherwise the run would keep an earlier stage's.
            head.append("Model.validation = None")
    steps_not_made = stage.total - last_step
    bindings = _STEPS_BINDING.sub(lambda steps: f"{steps[1]}{int(steps[3]) - steps_not_made}", stage.bindings)
    return "\n".join([*head, "", bindings, ""])


def _replace_file(path: Path, text: str, written: Collection[str], was_recorded: bool) -> None:
    """Writes a gin file. What was there is kept under another name, unless it is one of the texts `written` before."""
    found = path.read_bytes() if path.exists() else None
    if found is not None and found not in {each.encode() for each in (text, *written)}:
        names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
        backup = next(name for name in names if not name.exists())
        atomic_write(backup, [found])
        if was_recorded:
            log.warning(f"{path} has been edited, and this call writes it anew. Your version is kept as {backup.name}.")
        else:
            log.info(f"The earlier {path} is kept as {backup.name}.")
    atomic_write(path, [text.encode()])
