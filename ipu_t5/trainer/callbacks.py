"""Transformers' `CallbackHandler`, extended to outlive a closed terminal and to save its callbacks' states."""

from __future__ import annotations

import contextlib
import copy
import json
from typing import Any, Mapping

import transformers
from tqdm.auto import tqdm
from transformers import trainer_callback

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log

_CONSOLE_CALLBACKS = (transformers.PrinterCallback, transformers.ProgressCallback)


class CallbackHandler(trainer_callback.CallbackHandler):
    """Sends events to a trainer's callbacks."""

    def call_event(self, event: str, args: Any, state: Any, control: Any, **details: Any) -> Any:
        alone = copy.copy(self)
        for callback in list(self.callbacks):
            alone.callbacks = [callback]
            try:
                control = trainer_callback.CallbackHandler.call_event(alone, event, args, state, control, **details)
            except (OSError, ValueError):
                if type(callback) not in _CONSOLE_CALLBACKS:
                    raise
                self.callbacks.remove(callback)  # Its stream has been closed, which is no reason to stop.
                # A bar that fails to draw keeps the lock that all threads share.
                with contextlib.suppress(RuntimeError):
                    tqdm.get_lock().release()
        return control

    def states(self) -> dict[str, Any]:
        """The states of the callbacks that have one, as `TrainerState.stateful_callbacks` holds them."""
        return copy.deepcopy(transformers.TrainerState(stateful_callbacks=self._stateful()).stateful_callbacks)

    def restore(self, states: Mapping[str, Any]) -> None:
        """Gives the callbacks their saved attributes, such as a patience counter. Their arguments stay as given."""
        for name, saved in states.items():
            namesakes = [callback for callback in self._stateful() if type(callback).__name__ == name]
            for callback, state in zip(namesakes, saved if isinstance(saved, list) else [saved]):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def check_savable(self) -> None:
        for name, state in self.states().items():
            try:
                json.dumps(state)
            except (TypeError, ValueError) as error:
                raise UserError(f"A checkpoint can't hold {name}'s state: {error}. Give it JSON's types.") from None

    def has_stopped_early(self) -> bool:
        """Whether early stopping has run out of patience."""
        for callback in self.callbacks:
            if isinstance(callback, transformers.EarlyStoppingCallback):
                misses = callback.early_stopping_patience_counter
                if misses and misses >= callback.early_stopping_patience:
                    log.info("This run has stopped early. To go on, raise early_stopping_patience.")
                    return True
        return False

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, trainer_callback.ExportableState)]
