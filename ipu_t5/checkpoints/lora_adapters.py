"""A LoRA checkpoint: the adapters' weights, and the name and fingerprint of the weights that they belong to."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any, Hashable, Iterable, Iterator, Mapping

from torch import Tensor

from ipu_t5.checkpoints import locate, weights
from ipu_t5.checkpoints.hub_checkpoint import HubCheckpoint
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.checkpoints.mesh.checkpoint import MeshCheckpoint
from ipu_t5.core import hub
from ipu_t5.core.atomic_files import atomic_directory
from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import meta_copy
from ipu_t5.core.setting_names import setting
from ipu_t5.models.architecture import LORA, Architecture
from ipu_t5.models.lora_adapters import attach_adapters, base_of, tunable_parameters
from ipu_t5.models.resizing import with_new_rows
from ipu_t5.models.t5 import T5
from ipu_t5.nn.lora import BaseWeights, LoRA

_FINGERPRINT = re.compile(r"sha256:([0-9a-f]{64})")
_FIRST_NEW_ROW = "first_new_row"
NEW_ROWS = ".new_rows.weight"  # Follows a table's name. Files have the rows' own values, with no scale.


def identify_base(network: T5, name: object) -> BaseWeights:
    """Identifies a network's frozen weights. `name`, which the run began from, is kept only if it holds them."""
    own = fingerprint(network, dict(network.named_parameters()))
    if isinstance(name, str) and _is_permanent(name):
        source = locate.locate_checkpoint(name)
        _, tensors = weights.read_weights(source.folder)
        if fingerprint(network, tensors) == own:
            return base_at(source, own, name)
    return BaseWeights(None, own)


def base_at(source: Checkpoint, fingerprint: str, path: str) -> BaseWeights:
    """The record of a base that was found as `source`: its repository and commit, or else its `path`."""
    if isinstance(source, HubCheckpoint):
        return BaseWeights(source.snapshot.repository, fingerprint, source.snapshot.commit)
    return BaseWeights(path, fingerprint)


def versions_of(name: str) -> Iterator[Checkpoint]:
    """The models that an adapter's base may be, likeliest first, for its fingerprint to choose among.

    If its hub name has no commit, those are the cached commits, and then the earlier ones with other weights.
    """
    repository = locate.hub_name(name)
    if not repository or "@" in repository:
        yield locate.locate_checkpoint(name)
        return
    seen: set[Hashable] = set()
    for commit in _commits_to_try(repository):
        with contextlib.suppress(UserError):  # A repository's first commits hold no model.
            source = locate.locate_checkpoint(hub.with_revision(repository, commit))
            shards = weights.shard_names(weights.weight_file(source.folder))
            # In the cache, equal files are links to one.
            if (files := tuple((source.folder / shard).resolve() for shard in shards)) not in seen:
                seen.add(files)
                yield source
    if not seen:
        yield locate.locate_checkpoint(name)  # To say what is wrong.


def _commits_to_try(repository: str) -> Iterator[str]:
    for commit in hub.cached_commits(repository):
        cached = hub.cached_snapshot(hub.with_revision(repository, commit))
        if cached and any((cached.folder / name).is_file() for name in weights.WEIGHT_FILES):
            yield commit
    with contextlib.suppress(NotFoundError):
        yield from hub.commits(repository)


def fingerprint(network: T5, tensors: Mapping[str, Tensor]) -> str:
    """A hash of the `tensors` that `network` keeps frozen. It depends on their values, and not on the files' form."""
    frozen = dict(network.named_parameters()).keys() & tensors.keys() - tunable_parameters(network).keys()
    return weights.digest_of({name: tensors[name] for name in frozen})


def write_adapter(folder: Path, network: T5, max_length: int) -> None:
    """Writes an adapter's checkpoint. A base that has no name is copied beside `folder`, once for the whole run."""
    assert network.lora and network.base
    copy = base_copy_folder(folder, network.base)
    if network.base.name is None and not copy.is_dir():
        log.info(f"Keeping the frozen weights in {copy}, since no hub model or exported folder is known to have them.")
        with atomic_directory(copy) as staging:
            weights.write_network(staging, base_of(network), max_length)
    tensors: dict[str, Tensor] = dict(tunable_parameters(network))
    own: dict[str, Any] = {"lora": dataclasses.asdict(network.lora), "base": network.base._asdict()}
    for table, rows in network.new_rows.items():
        tensors[f"{table}{NEW_ROWS}"] = rows.values()
        own[_FIRST_NEW_ROW] = rows.start
    weights.write_tensors(folder / weights.FILE_OF_KIND[LORA], tensors)
    write_json(folder / weights.CONFIG_FILE, {**network.architecture.to_config(LORA), **own})


def base_copy_folder(checkpoint: Path, base: BaseWeights) -> Path:
    """The folder of a run's own copy of its base. It is found from the checkpoint's, so that the run can be moved."""
    return checkpoint.resolve().parent / f"base-{base.fingerprint.partition(':')[2][:12]}"


def check_not_base_folder(folder: Path, network: T5) -> None:
    """Refuses to write into the folder of the network's base, without which no checkpoint of its run would load."""
    if base := network.base:
        place = Path(base.name) if base.name else base_copy_folder(folder, base)
        if place.is_dir() and place.resolve() == folder.resolve():
            raise UserError(f"{folder} holds this adapter's base, which an export would replace. Use another folder.")


def read_adapter(folder: Path, dropout_rate: float | None, defer: bool, elsewhere: PathLike | None) -> T5:
    """Loads an adapter onto its base. `elsewhere` is where the base may be, if it has moved."""
    lora, base = read_lora_settings(folder)
    architecture = weights.read_architecture(folder).with_dropout(dropout_rate)
    places = [hub.with_revision(base.name, base.commit) if base.name else str(base_copy_folder(folder, base))]
    if elsewhere is not None:
        places.append(locate.hub_name(elsewhere) or str(local_path(elsewhere).absolute()))
    network, tensors, source, place = _find_base(folder, architecture, lora, base, places)
    network = meta_copy(network) if defer else network
    network.base = base if place == places[0] and not base.name else base_at(source, base.fingerprint, place)
    missing, _ = weights.copy_weights(network, tensors, folder)
    if lacking := set(missing) - set(tunable_parameters(network)):
        raise UserError(f"{folder}'s config calls for {min(lacking)}, which its base lacks. Restore the config.")
    first_new_row = read_json(folder / weights.CONFIG_FILE).get(_FIRST_NEW_ROW)
    return load_adapter_tensors(network, weights.read_tensors(weights.weight_file(folder)), first_new_row, folder)


def load_adapter_tensors(network: T5, tensors: Mapping[str, Tensor], first_new_row: int | None, folder: Path) -> T5:
    """Loads the adapters' `tensors` into `network`, and returns it with any new rows that are among them."""
    rows = {} if first_new_row is None else {table: f"{table}{NEW_ROWS}" for table in network.tables}
    expected = {*tunable_parameters(network), *rows.values()}
    if mismatched := sorted(tensors.keys() ^ expected):
        problem = "lacks" if mismatched[0] in expected else "has no use for"
        raise UserError(
            f"{folder} {problem} {mismatched[0]}, by its own LoRA settings. Restore it, or use another checkpoint."
        )
    weights.copy_weights(network, tensors, folder)
    if first_new_row is None:
        return network
    return with_new_rows(network, first_new_row, {table: tensors[name] for table, name in rows.items()})


def _is_permanent(name: str) -> bool:
    """Whether `name` has whole weights that Transformers reads, and that no run will prune."""
    source = locate.locate_checkpoint(name)
    return not (isinstance(source, MeshCheckpoint) or source.state() or weights.is_adapter(source.folder))


def read_lora_settings(folder: Path) -> tuple[LoRA, BaseWeights]:
    """An adapter checkpoint's LoRA settings, and its base."""
    config = weights.read_config(folder)
    try:
        base = BaseWeights(**config["base"])
        if _FINGERPRINT.fullmatch(base.fingerprint) and all(isinstance(x, (str, type(None))) for x in base):
            return LoRA(**{field.name: config["lora"][field.name] for field in dataclasses.fields(LoRA)}), base
    except (KeyError, TypeError):
        pass
    raise UserError(
        f"{folder / weights.CONFIG_FILE} doesn't describe an adapter and its base. "
        "Restore it, or use another checkpoint."
    )


def _find_base(
    folder: Path, architecture: Architecture, lora: LoRA, base: BaseWeights, places: Iterable[str]
) -> tuple[T5, Mapping[str, Tensor], Checkpoint, str]:
    """An empty network, the base's tensors, their source, and the place that had it."""
    problems = []
    for place in places:
        try:
            for source in versions_of(place):
                if isinstance(source, MeshCheckpoint) or weights.is_adapter(source.folder):
                    problems.append(f"{place} isn't a whole model in Transformers' format")
                    continue
                base_architecture, tensors = weights.read_weights(source.folder)
                tied = base_architecture.tie_word_embeddings
                size = base_architecture.vocab_size  # New rows may have made the adapter's larger.
                network = T5(dataclasses.replace(architecture, tie_word_embeddings=tied, vocab_size=size))
                attach_adapters(network, lora)
                if fingerprint(network, tensors) == base.fingerprint:
                    return network, tensors, source, place
                problems.append(f"{place} has other weights than those it was trained on")
        except NotFoundError as error:
            problems.append(f"{place} can't be found" + (f" ({str(error)[:-1]})" if locate.hub_name(place) else ""))
    raise UserError(
        f"{folder} is a LoRA adapter, and needs its base model, but {', and '.join(dict.fromkeys(problems))}. "
        f"Put the base back, or give its new place as {setting('model_spec')}."
    )
