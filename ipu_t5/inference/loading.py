"""Loading a model: choosing its weights and vocabulary, and reading them from a run that may be pruning."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    Optional,
    Union,
)

from ipu_t5.checkpoints import locate, prune_lock, tokenizer_files, weight_sources, weights
from ipu_t5.checkpoints.attachments import INFERENCE_FILE, Attachments, read_attachments
from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.initial_weights import (
    began_from,
    digest,
    is_recorded_as,
    may_have_weights,
    origin_name,
    portable_name,
    recorded,
)
from ipu_t5.checkpoints.manager import Checkpoint, CheckpointManager, CheckpointSteps, Step, check_step
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager, MeshCheckpoint, check_shards_have_index
from ipu_t5.checkpoints.weight_sources import WeightSource, architecture_of, cache_key, step_of
from ipu_t5.core import hub
from ipu_t5.core.checks import UNSET, PathLike, check_float
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import is_meta
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.setting_names import setting
from ipu_t5.estimators.interface import Estimator
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.json_vocabulary import JsonVocabulary
from ipu_t5.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    import transformers


ModelSpec = Union[PathLike, Architecture, "transformers.PretrainedConfig", None]
TaskVocabulary = Callable[[], Optional[Vocabulary]]  # Returns the Task's own, for a model that has none.
_T5_VOCAB_SIZES = (32_100, 32_128)  # As it is, and padded.
_LOAD_LOCK = threading.RLock()  # Threads that predict at once share one load.


class ModelLoader:
    """Finds and loads a run's weights and vocabulary. It keeps the last network until the weights on disk change."""

    def __init__(
        self,
        run: CheckpointManager,
        model_spec: ModelSpec,
        vocabulary: Any,
        seed: int,
        defer: bool = False,
        revision: str | None = None,
    ):
        self.run = MeshAwareManager(run.path)
        self._seed = seed
        self._defer = defer
        self.model_spec = _as_spec(model_spec) if revision is None else locate.at_revision(model_spec, revision)
        self._snapshots: dict[str, hub.Snapshot] = {}
        self._given_vocabulary = vocabulary
        self._networks: dict[Any, T5] = {}
        self._estimator: Estimator | None = None  # The one that the network was loaded for, or trained by.
        self._is_packed = False  # Then no other can run it.
        self._borrowers: set[threading.Thread] = set()  # Those that have been given the network, and may be running it.
        self._vocabularies: dict[Any, Vocabulary] = {}
        self._inference_configs: dict[Any, InferenceConfig] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for another process, reads its own weights. Packed ones and threads can't be copied."""
        return {**vars(self), "_networks": {}, "_borrowers": set()}

    @contextlib.contextmanager
    def pause_pruning(self, *others: object) -> Iterator[None]:
        """Keeps in place the checkpoints of this run, and of any run that the arguments or `others` name.

        Within it, a hub name also keeps the commit that it first meant to this loader.
        """
        sources = (self.run.path, self.model_spec, self._given_vocabulary, *others)
        with prune_lock.pause_pruning(*sources), hub.remembering(self._snapshots):
            yield

    def latest(self) -> Checkpoint | None:
        """The run's latest checkpoint, or None for a new run. It refuses a folder that isn't this model's run."""
        latest = self.run.latest()
        if latest:
            self.check_size(latest)
        elif (self.run.path / weights.CONFIG_FILE).exists() and not self._spec_is_the_run_folder():
            raise UserError(
                f"{self.run.path} is one model's folder, not a run's. "
                f"Pass it as {setting('model_spec')}, with the run's folder or a new one as {setting('model_dir')}."
            )
        else:
            check_shards_have_index(self.run.path)
        return latest

    def select(self, steps: CheckpointSteps, timeout: float | None = None) -> Iterable[WeightSource]:
        """The weights that inference should use: a list, unless `steps` is None and they are waited for."""
        if timeout is not None:
            check_float("timeout", timeout)
        with self.pause_pruning():
            return self._select(steps, timeout)

    def _select(self, steps: CheckpointSteps, timeout: float | None) -> Iterable[WeightSource]:
        if latest := self.latest():
            self._check_spec(latest, to_train=False)
        if latest or (steps is None and self.run.path.is_dir()):
            return self.run.follow(timeout) if steps is None else self.run.select(steps)
        if self.model_spec is None:
            path = self.run.path
            hint = did_you_mean(path.name, (entry.name for entry in path.parent.glob("*") if entry != path))
            remedy = f"Check {setting('model_dir')}, train first, or give a {setting('model_spec')}."
            raise NotFoundError(f"{path} has no checkpoint.{hint} {remedy}")
        if steps not in (UNSET, -1, 0, "all", [-1], [0]):
            raise NotFoundError(f"{self.run.path} has no checkpoint {steps!r}, nor any other. Train it first.")
        found = self.spec_weights(self.model_spec, -1 if steps in (-1, [-1]) else UNSET)
        if cache_key(found) not in self._networks:
            log.info(f"{self.run.path} has no checkpoint. Using {setting('model_spec')}'s weights as step 0.")
        return [found]

    def select_one(self, step: Step) -> WeightSource:
        """As `select`, for a single step."""
        return next(iter(self.select(check_step(step))))

    def network(
        self, source: WeightSource, dropout_rate: float | None = None, estimator: Estimator | None = None
    ) -> T5:
        """The network with these weights, loaded unless it is the one last used.

        With an `estimator`, it may be fit only for that one's predictors.
        """
        key = cache_key(source)
        with _LOAD_LOCK:
            self._borrowers.add(threading.current_thread())
            pack = estimator.weight_packer if estimator and isinstance(source, Checkpoint) else None
            is_kept = key in self._networks and (self._estimator == estimator or not (self._is_packed or pack))
            if not is_kept or dropout_rate not in (None, self._networks[key].architecture.dropout_rate):
                self._networks.clear()  # Frees the old weights first.
                base = None if isinstance(self.model_spec, Architecture) else self.model_spec
                defer = self._defer or pack is not None
                network = weight_sources.network_from_source(source, dropout_rate, self._seed, defer, base)
                if pack:
                    pack(network)
                self._networks[key], self._estimator, self._is_packed = network, estimator, pack is not None
            return self._networks[key]

    def vocabulary(self, source: WeightSource, task_vocabulary: TaskVocabulary = lambda: None) -> Vocabulary:
        """The vocabulary that was given, or else the model's own, the Task's or T5's."""
        key = cache_key(source)
        if key in self._vocabularies:
            return self._vocabularies[key]
        given = self._read_given_vocabulary()
        folder = weight_sources.vocabulary_folder(source) if isinstance(source, Checkpoint) else None
        is_trained_here = isinstance(source, Checkpoint) and source.folder.parent == self.run.path
        try:
            own = tokenizer_files.read_vocabulary(folder) if folder else None
        except UserError:
            if not given or is_trained_here:
                raise
            own = None
        if given and own and not given.agrees_with(own):
            if is_trained_here:
                raise UserError(
                    f"{self.run.path} was trained with another vocabulary (a {own}) than the one given (a {given}), "
                    f"so their ids mean different things. Leave out {setting('vocabulary')}, "
                    f"or use a new {setting('model_dir')}."
                )
            log.warning(f"Using the given vocabulary (a {given}), though the model's own (a {own}) differs.")
        elif given and own and (own.size > given.size or is_trained_here):
            if own.size < given.size:
                log.warning(f"Using the run's own vocabulary (a {own}), without the given one's further tokens.")
            given = own  # The given one, as the run read it or has since repaired it.
        vocabulary = given or own or task_vocabulary() or _t5_vocabulary(source)
        if isinstance(source, MeshCheckpoint) and isinstance(vocabulary, JsonVocabulary):
            vocabulary = vocabulary.with_seqio_ids()
        tokenizer_files.check_fits(vocabulary, architecture_of(source), folder if vocabulary is own else None)
        if given or own:
            self._vocabularies = {key: vocabulary}
        return vocabulary

    def inference_config(self, source: WeightSource) -> InferenceConfig:
        """The model's templates, labels, lengths and decoding settings, read again only if their files change."""
        names = (INFERENCE_FILE, weights.GENERATION_CONFIG_FILE) if isinstance(source, Checkpoint) else ()
        key = (source, *(_file_version(f"{source.folder}/{name}") for name in names))  # type: ignore[union-attr]
        config = self._inference_configs.get(key) or InferenceConfig.of(source)
        self._inference_configs = {key: config}
        return config

    def training_weights(self) -> WeightSource:
        """The weights that `train` would start from, given no `init_checkpoint`."""
        return self.latest() or self.spec_weights(self.model_spec or hub.T5_SMALL)

    def training_vocabulary(self, task_vocabulary: TaskVocabulary) -> Vocabulary:
        """The vocabulary that `train` would use, found without loading or downloading any weights."""
        spec = self.model_spec
        if latest := self.latest():
            return self.vocabulary(latest, task_vocabulary)
        return self._read_given_vocabulary() or self.vocabulary(
            self.spec_weights(spec or hub.T5_SMALL), task_vocabulary
        )

    def vocabulary_name(self) -> Any:
        """The given vocabulary, as a name if it has one."""
        given = self._given_vocabulary
        return portable_name(given) if isinstance(given, (str, os.PathLike)) else given

    def keep(self, checkpoint: Checkpoint, network: T5, estimator: Estimator) -> None:
        """Caches the network that `estimator` has just trained, to spare the next call from loading it."""
        self._networks = {} if is_meta(network) else {cache_key(checkpoint): network}
        self._estimator, self._is_packed = estimator, False

    def check_size(self, checkpoint: Checkpoint) -> None:
        """Refuses a checkpoint of another size than the `model_spec`, which is surely a mix-up."""
        spec = self.model_spec
        if isinstance(spec, str) and locate.hub_name(spec):  # The name may since have come to mean another model.
            began_with = recorded(checkpoint.state().get("origin", {}), "model_spec")
            spec = began_with if is_recorded_as(spec, began_with) else spec
        wanted = spec if spec is None or isinstance(spec, Architecture) else locate.cached_config(spec)
        if wanted:
            weight_sources.check_same_size(checkpoint, architecture_of(wanted))

    def check_start(self, init_checkpoint: PathLike | None, step: Step = UNSET) -> int | None:
        """Refuses to resume from other weights than those asked for. Returns the run's first step, if it has begun."""
        latest = self.latest()
        if latest is None:
            return None
        self._check_spec(latest, to_train=True)
        origin = latest.state().get("origin", {})
        if init_checkpoint is None or began_from(origin, init_checkpoint, step):
            return origin.get("first_step", latest.step)
        if digest(given := locate.locate_checkpoint(init_checkpoint, step)) == digest(latest):
            return given.step
        raise self._other_weights_error(origin, init_checkpoint, "To go on with this run, call train without them")

    def _check_spec(self, latest: Checkpoint, to_train: bool) -> None:
        """Refuses a `model_spec` that names other weights than the run began from."""
        spec = self.model_spec
        origin = latest.state().get("origin", {})
        saved_spec, init_checkpoint = origin.get("model_spec"), origin.get("init_checkpoint")
        goes_on_from_mesh = init_checkpoint and Path(init_checkpoint).parent == self.run.path
        if spec is None or not origin_name(origin) or goes_on_from_mesh or self._spec_is_the_run_folder():
            return
        if isinstance(spec, Architecture):  # To inference it gives only the size, which `check_size` has compared.
            began_pretrained = isinstance(saved_spec, str) and not init_checkpoint
            if to_train and began_pretrained:
                raise self._other_weights_error(
                    origin, "random weights", f"To go on with this run, leave out {setting('model_spec')}"
                )
        elif not _is_origin_of_run(spec, origin, trust_name=bool(init_checkpoint) or not to_train):
            raise self._other_weights_error(origin, spec, f"To use this run, leave out {setting('model_spec')}")

    def _other_weights_error(self, origin: Mapping[str, Any], given: PathLike, remedy: str) -> UserError:
        name = origin_name(origin)
        if isinstance(name, str):
            began = f" ({name}, as it was then)"
        elif name:
            began = " (random ones)"
        else:
            began = ""
        return UserError(
            f"{self.run.path} already has checkpoints, and began from other weights{began} than {given}. "
            f"{remedy}. To start from those, use a new {setting('model_dir')}."
        )

    def _spec_is_the_run_folder(self) -> bool:
        return isinstance(self.model_spec, (str, os.PathLike)) and portable_name(self.model_spec) == str(self.run.path)

    def network_to_train(self, source: WeightSource, dropout_rate: float | None) -> T5:
        """A network for training to change, and that therefore no longer matches any file."""
        with _LOAD_LOCK:
            if self._borrowers - {threading.current_thread()}:
                self._networks.clear()
            network = self.network(source, dropout_rate)
            self._networks.clear()
            self._borrowers.clear()
        return network

    @staticmethod
    def spec_weights(spec: PathLike | Architecture, step: Step = UNSET) -> WeightSource:
        """The weights that a `model_spec` names, as step 0."""
        if isinstance(spec, Architecture):
            return spec
        return dataclasses.replace(locate.find_checkpoint(spec, step), step=0)

    def _read_given_vocabulary(self) -> Vocabulary | None:
        given = self._given_vocabulary
        if given is None or isinstance(given, Vocabulary):
            return given
        if isinstance(given, (str, os.PathLike)):
            return locate.locate_vocabulary(given)
        from ipu_t5.data.vocabularies import from_seqio  # Loads seqio, as the user has already.

        return from_seqio(given)


def _file_version(path: str) -> tuple[int, ...]:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return ()
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _is_origin_of_run(spec: PathLike, origin: Mapping[str, Any], trust_name: bool) -> bool:
    """Whether `spec` is a run's first weights, or the `model_spec` that its `init_checkpoint` was laid over.

    `trust_name` spares each prediction a look at the weights.
    """
    saved_spec = recorded(origin, "model_spec")
    if (trust_name and is_recorded_as(spec, saved_spec)) or began_from(origin, spec):
        return True
    was_laid_over = bool(origin.get("init_checkpoint")) and isinstance(saved_spec, str)
    return was_laid_over and may_have_weights(str(saved_spec), digest(locate.locate_checkpoint(spec)))


def _as_spec(model_spec: ModelSpec) -> PathLike | Architecture | None:
    if model_spec is None or isinstance(model_spec, (str, os.PathLike, Architecture)):
        return model_spec
    if not hasattr(model_spec, "to_dict"):
        raise UserError(f"model_spec must be a hub name, a folder or a transformers.T5Config, not {model_spec!r:.80}.")
    return Architecture.from_config(model_spec.to_dict())


def _t5_vocabulary(source: WeightSource) -> Vocabulary:
    """T5's own vocabulary, for weights that come without one, provided that it can be theirs."""
    if isinstance(source, Checkpoint):
        if name := tokenizer_files.custom_vocabulary_name(source.folder):
            raise UserError(f"{source.folder} was trained with a {name}, which it can't hold. Pass that as vocabulary.")
        _check_takes_t5_vocabulary(source.folder, architecture_of(source))
        log.info(f"{source.folder} has no tokenizer files. Using T5's vocabulary; pass vocabulary= for another.")
    return locate.locate_vocabulary(hub.T5_SMALL)


def _check_takes_t5_vocabulary(name: PathLike, architecture: Architecture) -> None:
    if architecture.vocab_size not in _T5_VOCAB_SIZES:
        unlike = f"{architecture.vocab_size:,} embeddings"
    elif architecture.special_ids != Architecture().special_ids:
        unlike = f"special ids ({', '.join(f'{key} {index}' for key, index in architecture.special_ids.items())})"
    else:
        return
    raise UserError(
        f"{name} has no tokenizer files, and its {unlike} aren't those of T5's vocabulary. "
        "Pass the one that it was trained with as vocabulary."
    )


class LoadedCheckpoint(NamedTuple):
    """All that a call needs of a checkpoint, held in memory, since its folder may be pruned at any moment."""

    source: WeightSource
    state: dict[str, Any]
    attachments: Attachments
    inference: InferenceConfig
    vocabulary: Vocabulary
    network: T5


@dataclass(frozen=True)
class CheckpointReader:
    """Loads checkpoints on every process, from a run whose trainer may prune them meanwhile."""

    loader: ModelLoader
    process_group: ProcessGroup
    task_vocabulary: TaskVocabulary = lambda: None
    estimator: Estimator | None = None  # The one that will run the networks, if nothing else will read them.
    check: Callable[[InferenceConfig], object] = lambda config: None  # May refuse a model before its weights are read.

    def read(self, step: Step) -> LoadedCheckpoint:
        """Loads the checkpoint of one step, which is chosen as for `eval`."""
        return self.read_chosen(lambda: self.loader.select_one(step))

    def read_chosen(self, select: Callable[[], WeightSource]) -> LoadedCheckpoint:
        """Loads the weights that `select` gives on the first process."""

        def choose() -> list[WeightSource]:
            return [self.process_group.on_rank_zero(select)]

        return next(self.read_each(choose(), choose))

    def read_each(
        self, chosen: Iterable[WeightSource], choose_again: Callable[[], Iterable[WeightSource]]
    ) -> Iterator[LoadedCheckpoint]:
        """Loads each of `chosen` in turn, skipping any that is pruned first. If all are, it calls `choose_again`."""
        while True:
            has_read = has_missed = False
            for source in self.process_group.iterate_on_rank_zero(chosen):
                loaded: list[LoadedCheckpoint] = []
                if all(self.process_group.on_every_rank(functools.partial(self._read_into, loaded, source))):
                    has_read = True
                    yield loaded.pop()
                else:
                    has_missed = True
                    log.warning(f"Passing over step {step_of(source)}, which was pruned before it could be read.")
            if has_read or not has_missed:
                return
            chosen = choose_again()

    def _read_into(self, loaded: list[LoadedCheckpoint], source: WeightSource) -> bool:
        """Appends the checkpoint to `loaded`, or returns False if it has been pruned.

        Pruning renames the whole folder first. So an error with the folder still there is a real one.
        """
        saved = source if isinstance(source, Checkpoint) else None
        try:
            with self.loader.pause_pruning():
                # These may rightly be missing, so they come before the weights, which show if the folder has gone.
                state = saved.state() if saved else {}
                attachments = read_attachments(saved.folder) if saved else {}
                config = self.loader.inference_config(source)
                self.check(config)
                vocabulary = self.loader.vocabulary(source, self.task_vocabulary)
                network = self.loader.network(source, estimator=self.estimator)
            loaded.append(LoadedCheckpoint(source, state, attachments, config, vocabulary, network))
        except Exception:
            if not (saved and saved.is_gone()):
                raise
        return bool(loaded)
