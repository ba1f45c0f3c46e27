"""`load`: a trained model from any source, as a `TextModel`."""

from __future__ import annotations

import functools

from ipu_t5.checkpoints.locate import at_revision, find_checkpoint
from ipu_t5.checkpoints.manager import CheckpointManager, Step, check_step
from ipu_t5.checkpoints.weight_sources import step_of
from ipu_t5.config import plugins
from ipu_t5.config.arguments import NAMES, ModelArguments
from ipu_t5.core.checks import UNSET, PathLike, checks_arguments, local_path
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import renamed_settings, setting
from ipu_t5.core.torch_defaults import torch_defaults
from ipu_t5.data.checks.text_policy import Auditor
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.inference.loading import CheckpointReader, LoadedCheckpoint, ModelLoader
from ipu_t5.inference.runner import ModelRunner
from ipu_t5.inference.text_model import TextModel


@checks_arguments()
@torch_defaults()
def load(
    source: PathLike,
    checkpoint: Step | None = None,
    *,
    precision: str = "auto",
    device: str | None = None,
    revision: str | None = None,
    estimator: Estimator | None = None,
    vocabulary: PathLike | None = None,
) -> TextModel:
    """Loads a model to use. It writes nothing, and needs `source` no longer once it has returned.

    Args:
        source: A run, a checkpoint, an export, an adapter, a Transformers or Mesh folder, or a hub name.
        checkpoint: Of a run: a step, "best", or -1 for the latest. None means the best, if validation chose one and has
            seen the latest, and otherwise the latest.
        precision: As in `TorchEstimator`. "int8" runs on the CPU.
        device: "cpu", "cuda" or "cuda:N". None means the best that is present.
        revision: The branch, tag or commit of a model on the hub. None means the newest.
        estimator: Where to run, in place of `precision` and `device`.
        vocabulary: A SentencePiece file or a hub name, for a model that has no tokenizer files, as Mesh's don't.
    """
    step = UNSET if checkpoint is None else check_step(checkpoint)
    with renamed_settings(model_spec=setting("source")):
        source = source if revision is None else at_revision(source, revision)
    run = CheckpointManager(local_path(source))
    chosen = estimator_for(precision, device, estimator)
    arguments = ModelArguments(run, {**dict.fromkeys(NAMES, UNSET), "estimator": chosen})
    estimator = arguments.estimator
    loader = ModelLoader(run, None, vocabulary, seed=0, defer=estimator.defers_weights)
    reader = CheckpointReader(loader, estimator.process_group(), estimator=estimator)
    with loader.pause_pruning(source):
        loaded = reader.read_chosen(lambda: find_checkpoint(source, step))
    saved = loaded.state.get("settings", {})
    settings = arguments.settings({name: saved[name] for name in ("seed", "text_policy") if name in saved})
    log.info(f"Running on {estimator.for_inference().describe()}.")
    return text_model(loaded, estimator, Auditor(settings.text_policy), settings.seed)


def text_model(loaded: LoadedCheckpoint, estimator: Estimator, auditor: Auditor, seed: int = 0) -> TextModel:
    """The model of a checkpoint that has been read, with any rewriter that it names."""
    make_predictor = functools.partial(estimator.predictor, loaded.network)
    runner = ModelRunner(step_of(loaded.source), make_predictor, loaded.vocabulary, loaded.inference, auditor)
    return TextModel(runner, plugins.rewriter_of(loaded.attachments), seed)


def estimator_for(precision: str, device: str | None, estimator: Estimator | None = None) -> Estimator | None:
    """The estimator that `load`'s arguments ask for, or None if they leave it open."""
    if precision == "auto" and device is None:
        return estimator
    if estimator is not None:
        given = setting("precision" if device is None else "device")
        raise UserError(f"Give {setting('estimator')} or {given}, not both. An estimator has its own.")
    return TorchEstimator("cpu" if device is None and precision == "int8" else device, precision)
