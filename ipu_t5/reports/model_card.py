"""An export's model card, from the history that led to its checkpoint. It holds no example and no local path."""

from __future__ import annotations

import dataclasses
import math
import re
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

from safetensors import safe_open

from ipu_t5.checkpoints.attachments import ATTRIBUTES_FILE, INFERENCE_FILE, LEXICON_FILE
from ipu_t5.checkpoints.history import HistoryEntry, examples_covered
from ipu_t5.checkpoints.initial_weights import origin_name
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.checkpoints.weight_sources import WeightSource
from ipu_t5.core import hub
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import UserError
from ipu_t5.core.escaping import printable
from ipu_t5.core.json_files import read_json
from ipu_t5.decoding.options import CONSTRAINTS, SearchConfig
from ipu_t5.models.architecture import LORA, PLAIN, Architecture
from ipu_t5.reports.notebook_tables import format_value
from ipu_t5.reports.recorders import library_versions
from ipu_t5.reports.run_history import PathShortener, Phase, RunHistory, describe_decoding, describe_examples

if TYPE_CHECKING:
    from huggingface_hub import EvalResult

_MAX_VALIDATIONS = 20
_MAX_ANCESTORS = 20
# Settings that shape a model, beside those in the list of hyperparameters.
_OTHER_SETTINGS = (
    "sequence_length",
    "pack",
    "dropout_rate",
    "objective",
    "variable_filter",
    "group_by_attribute",
    "lora",
)
_NAME = "name = {name!r}  # This folder, or its name on the hub."
_GENERATING = """outputs = model.generate(**tokenizer("Your input", truncation=True, return_tensors="pt"))
print(tokenizer.decode(outputs[0], skip_special_tokens=True))"""
_USAGE = {  # By the library that loads the export.
    "transformers": f"""from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

{_NAME}
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
{_GENERATING}""",
    "peft": f"""from peft import PeftConfig, PeftModelForSeq2SeqLM
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

{_NAME}
tokenizer, config = AutoTokenizer.from_pretrained(name), PeftConfig.from_pretrained(name)
base = config.base_model_name_or_path
base = name + "/" + base if base.startswith(".") else base
base = AutoModelForSeq2SeqLM.from_pretrained(base, revision=config.revision)
if len(tokenizer) > base.config.vocab_size:
    base.resize_token_embeddings(len(tokenizer))
model = PeftModelForSeq2SeqLM.from_pretrained(base, name)
model.get_base_model().generation_config = GenerationConfig.from_pretrained(name)  # PEFT doesn't read it.
{_GENERATING}""",
    "ipu_t5": f"""import ipu_t5

{_NAME}
model = ipu_t5.Model("runs/new", name)  # Transformers has no class for this network.""",
}


@dataclasses.dataclass(frozen=True)
class Ancestry:
    """The models that an export descends from."""

    names: Sequence[str]  # Of the models that this one came from, nearest first, as Markdown.
    hub_name: str | None  # The furthest of them, if it is on the hub.


def model_card(
    source: WeightSource,
    state: dict[str, Any],
    spec: PathLike | Architecture | None,
    folder: Path,
    decoding: SearchConfig,
    kind: str,
) -> str:
    """Returns the README of the export in `folder`, as Markdown.

    `state` is the JSON state of the checkpoint `source`. If that is no run's, the model's `spec` tells what it is.
    `kind` is that of the exported network.
    """
    from huggingface_hub import ModelCardData

    if isinstance(source, Checkpoint) and state:
        step = state["step"]
        run = RunHistory.read(source.folder.parent, source.folder.absolute().parent.name).until(step)
        start = origin_name(state.get("origin", {}))
    else:
        step = None
        run = RunHistory(folder.absolute().name, [], [], [], [])
        start = source.folder if spec is None and isinstance(source, Checkpoint) else spec
    ancestry = _ancestry(start)
    results = _final_results(run, step)
    library = {PLAIN: "transformers", LORA: "peft"}.get(kind, "ipu_t5")
    rewriter = read_json(folder / ATTRIBUTES_FILE) if (folder / ATTRIBUTES_FILE).is_file() else None
    if rewriter and rewriter["recipe"] != "rewriting":  # Only ipu_t5 can rewrite with the others.
        library = "ipu_t5"
    metadata = ModelCardData(
        library_name=library,
        base_model=ancestry.hub_name,
        tags=["text2text-generation", "ipu_t5"],
        metrics=sorted({name for entry in results for name in entry["metrics"]} - {"loss"}) or None,
        model_name=run.name,
        eval_results=_eval_results(results) or None,
    )
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_escape(run.name)}",
        _introduction(run, step, ancestry),
        *(_rewriter_usage(folder, rewriter, library) if rewriter else _usage(run, folder, decoding, library)),
        *_results(results, step),
        *_training(run),
        *_versions(run),
    ]
    return printable("\n\n".join(sections)) + "\n"


def _ancestry(start: object) -> Ancestry:
    """Follows local checkpoints back, as far as they still exist."""
    names: list[str] = []
    while isinstance(start, (str, Path)) and len(names) < _MAX_ANCESTORS:
        path = Path(start)
        if isinstance(start, str) and PureWindowsPath(start).drive and not path.exists():
            return Ancestry([*names, _code(PathShortener().name(start))], None)
        if isinstance(start, str) and not path.is_absolute() and not path.exists():
            repository, revision = hub.split_name(start)
            link = f"[{_escape(repository)}](https://huggingface.co/{repository})"
            return Ancestry([*names, f"{link} at revision {_code(revision)}" if revision else link], repository)
        is_checkpoint = path.name.startswith("model.ckpt-")
        names.append(_code(f"{path.absolute().parent.name}/{path.name}" if is_checkpoint else path.absolute().name))
        try:
            start = origin_name(Checkpoint(path).state().get("origin", {}))
        except (UserError, OSError):
            start = None
    if start is not None and not isinstance(start, (str, Path)):
        names.append("random weights")
    return Ancestry(names, None)


def _introduction(run: RunHistory, step: int | None, ancestry: Ancestry) -> str:
    source = ", which came from ".join(ancestry.names) or "an unrecorded model"
    if step is None:
        return f"A T5 model that ipu_t5 exported from {source}, without training it."
    names = ", then ".join(dict.fromkeys(_code(phase.call["data"].get("name")) for phase in run.phases()))
    trained = f"trained on {names}" if names else "made"
    return f"A T5 model at step {step} of a run {trained} with ipu_t5. The run started from {source}."


def _usage(run: RunHistory, folder: Path, decoding: SearchConfig, library: str) -> list[str]:
    notes = []
    if run.calls and (template := run.calls[-1]["data"].get("template")):
        notes.append(f"Its training inputs had the form {_code(template)}.")
    if library != "ipu_t5":
        how = f"searches with {decoding.beam_size} beams" if decoding.beam_size > 1 else "decodes greedily"
        if decoding.temperature:
            how = f"samples at temperature {decoding.temperature}"
        notes.append(f"By default `generate` {how}, for up to {decoding.max_length} tokens.")
    notes += _constraint(decoding, library)
    sections = ["## Use", f"```python\n{_USAGE[library].format(name=folder.absolute().name)}\n```"]
    return [*sections, " ".join(notes)] if notes else sections


def _constraint(decoding: SearchConfig, library: str) -> list[str]:
    """The sentences on what its outputs must fit, if anything."""
    name = next((name for name in CONSTRAINTS if getattr(decoding, name) is not None), None)
    if name is None:
        return []
    spans = ", with each free string a span of the input" if decoding.extractive else ""
    sentence = f"In ipu_t5, its outputs are constrained to the `{name}` in `{INFERENCE_FILE}`{spans}."
    return [sentence] if library == "ipu_t5" else [sentence, "`generate` doesn't apply that constraint."]


def _rewriter_usage(folder: Path, rewriter: dict[str, Any], library: str) -> list[str]:
    """How to use a model that rewrites, whose inputs aren't plain text."""
    attributes = rewriter["attributes"]
    code = (
        f"import ipu_t5\n\n{_NAME.format(name=folder.absolute().name)}\n"
        f'print(ipu_t5.Model("runs/new", name).predict(["Your text"], attribute={attributes[0]!r}))'
    )
    targets = ", ".join(map(_code, attributes))
    sections = ["## Use", f"It rewrites a text toward one of these attributes: {targets}.", f"```python\n{code}\n```"]
    if library != "ipu_t5":
        usage = _USAGE[library].format(name=folder.absolute().name)
        usage = usage.replace('"Your input"', repr(f"{rewriter['codes'][0]}Your text"))
        sections += ["Elsewhere, give it the attribute and then one sentence.", f"```python\n{usage}\n```"]
    if (folder / LEXICON_FILE).is_file():
        with safe_open(str(folder / LEXICON_FILE), framework="numpy") as lexicon:
            min_texts = lexicon.get_tensor("min_texts").item()
        sections.append(f"`{LEXICON_FILE}` knows only phrases that at least {min_texts} distinct training texts share.")
    return sections


def _final_results(run: RunHistory, step: int | None) -> list[HistoryEntry]:
    """The results of these very weights.

    There is one for each Task, split and metric: that on most examples, and then the last made.
    """
    entries = [entry for entry in run.results if entry["step"] == step and entry["metrics"]]
    entries.sort(key=lambda entry: (examples_covered(entry), entry["kind"] == "eval", entry.get("time") or 0))
    best = {(entry["task"], entry.get("split"), name): entry for entry in entries for name in entry["metrics"]}
    return [{**entry, "metrics": {name: entry["metrics"][name]}} for (_, _, name), entry in best.items()]


def _eval_results(results: Sequence[HistoryEntry]) -> list[EvalResult]:
    from huggingface_hub import EvalResult

    return [
        EvalResult(
            task_type="text2text-generation",
            dataset_type=entry["task"],
            dataset_name=entry["task"],
            dataset_split=entry.get("split"),
            metric_type=name,
            metric_value=value,
        )
        for entry in results
        for name, value in entry["metrics"].items()
        if value is not None
    ]


def _results(results: Sequence[HistoryEntry], step: int | None) -> list[str]:
    if not results:
        return ["## Results", "These weights weren't evaluated before they were exported."]
    rows = [
        [entry["task"], entry.get("split", ""), describe_examples(entry), describe_decoding(entry), *metric]
        for entry in results
        for metric in entry["metrics"].items()
    ]
    return ["## Results", _table(["Task", "Split", "Examples", "Decoding", "Metric", f"At step {step}"], rows)]


def _training(run: RunHistory) -> list[str]:
    phases = run.phases()
    if not phases:
        return []
    sections = ["## Training"]
    for phase in phases:
        sections += [f"### {phase.span}", *_phase(phase)]
    validations = [entry for entry in run.results if entry["kind"] == "validation"]
    if validations:
        steps = sorted({entry["step"] for entry in validations})
        stride = math.ceil(len(steps) / _MAX_VALIDATIONS)
        kept = set(steps[::-stride])  # From the end, so that the last is among them.
        names = list(dict.fromkeys(name for entry in validations for name in entry["metrics"]))
        rows = [
            [entry["step"], entry["task"], *(entry["metrics"].get(name, "") for name in names)]
            for entry in validations
            if entry["step"] in kept
        ]
        sections += ["### Validation during training", _table(["Step", "Task", *names], rows)]
    return sections


def _phase(phase: Phase) -> list[str]:
    data = phase.call["data"]
    settings = phase.call["settings"]
    shares = data.get("shares", {})
    mixed = ", ".join(f"{_code(task)} {share:.1%}" for task, share in shares.items()) if len(shares) > 1 else ""
    examples = sum(entry["examples"] or 0 for entry in phase.steps)
    summary = (
        f"{examples:,} examples were made from the {_code(data.get('split'))} split of {_code(data.get('name'))}"
        f"{f' ({mixed})' if mixed else ''}. It ran on {_escape(phase.call.get('device'))}."
    )
    others = {name: settings[name] for name in _OTHER_SETTINGS if settings.get(name) is not None}
    return [summary, _list({**phase.hyperparameters(), **others})]


def _versions(run: RunHistory) -> list[str]:
    """The versions of the libraries that trained it, or failing that, of those that exported it."""
    recorded = [call["versions"] for call in run.calls] or [library_versions()]
    libraries = dict.fromkeys(name for versions in recorded for name in versions)
    used = {name: dict.fromkeys(str(each[name]) for each in recorded if name in each) for name in libraries}
    title = "## Library versions" if run.calls else "## Library versions at export"
    return [title, _list({name: ", then ".join(versions) for name, versions in used.items()})]


def _list(values: Mapping[str, Any]) -> str:
    def written(value: Any) -> str:
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
        return text if re.fullmatch(r"[A-Za-z0-9 ,.+-]+", text) else _code(text)

    return "\n".join(f"- {_escape(name)}: {written(value)}" for name, value in values.items())


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [" | ".join(_escape(format_value(cell)) for cell in row) for row in [head, *rows]]
    return "\n".join(f"| {line} |" for line in [lines[0], " | ".join(["---"] * len(head)), *lines[1:]])


def _escape(value: Any) -> str:
    """Markdown that shows as `value` does. An underscore inside a word means nothing, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$#!@]|:(?=//)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def _code(value: Any) -> str:
    text = re.sub(r"[\r\n]", lambda match: repr(match[0])[1:-1], str(value))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"
