"""`inference_config.json`: what a model needs to be used as it was trained. Every checkpoint and export has one."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.attachments import INFERENCE_FILE
from ipu_t5.checkpoints.decoding_defaults import DecodingDefaults
from ipu_t5.checkpoints.manager import FORMAT_VERSION, Checkpoint
from ipu_t5.core.errors import UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.lengths import Lengths, feature_lengths
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.options import SearchConfig


@dataclasses.dataclass(frozen=True)
class InferenceConfig:
    """A model's templates, labels, lengths and decoding settings. A model from elsewhere has only the last.

    Attributes:
        templates: The `inputs` of the Tasks that it was last trained on, each once. None stands for a Task that has
            no template.
        earlier_templates: Those of the run's earlier Tasks. Text that fits one is left as it is.
        labels: A classifier's possible outputs.
        sequence_length: The lengths that the user gave, which cut longer text. With None, nothing is cut.
        lengths: The numbers that training used, given or not.
        decoding: Its decoding settings. Those that Transformers has too are stored in `generation_config.json`.
        without_eos: Those of "inputs" and "targets" that its seqio Tasks didn't end with EOS.
    """

    templates: Sequence[str | int | None] = ()
    earlier_templates: Sequence[str | int] = ()
    labels: Sequence[str] = ()
    sequence_length: Mapping[str, int] | None = None
    lengths: Lengths = dataclasses.field(default_factory=Lengths)
    decoding: DecodingDefaults = dataclasses.field(default_factory=DecodingDefaults)
    without_eos: Sequence[str] = ()

    @classmethod
    def of(cls, source: object) -> InferenceConfig:
        """Reads the config of a model's folder. Any other source of weights has the defaults."""
        if not isinstance(source, Checkpoint):
            return cls()
        path = source.folder / INFERENCE_FILE
        stored = read_json(path) if path.is_file() else source.state().get("inference")
        if stored is None:
            return cls(decoding=DecodingDefaults.read(source, {}))
        try:
            if stored.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
                raise UserError(f"{path} is from a later release. Upgrade ipu_t5.")
            lengths = Lengths.of(feature_lengths(stored.get("lengths")))
            decoding = DecodingDefaults.read(source, stored.get("decoding", {}))
            if decoding.options.get("max_length") == lengths.targets:  # No one chose it, so it follows the lengths.
                decoding = decoding.without("max_length")
            return cls(**{**stored, "lengths": lengths, "decoding": decoding})
        except (AttributeError, TypeError):
            raise UserError(f"{path} doesn't describe a model. Restore it, or use another checkpoint.") from None

    def with_sequence_length(self, given: Mapping[str, int] | None) -> InferenceConfig:
        """A copy that cuts at the `given` lengths. With None it cuts nothing, and `lengths` are at least the usual."""
        lengths = Lengths.of(given) if given else Lengths(*map(max, self.lengths, Lengths()))
        decoding = self.decoding.without("max_length") if given else self.decoding
        return dataclasses.replace(self, sequence_length=given, lengths=lengths, decoding=decoding)

    def search_config(self, options: Mapping[str, Any], n_best: int = 1) -> SearchConfig:
        """The search for a call that gave these `options`. The others are the model's own."""
        search = SearchConfig.of(self.decoding.under(options), self.lengths.targets, n_best)
        if options.get("min_length", 0) > search.max_length:
            raise UserError(
                f"{setting('min_length', search.min_length)} is above the length cap of {search.max_length} tokens. "
                f"Lower it, or raise {setting('max_length')}."
            )
        return search

    def write(self, folder: Path) -> None:
        fields: dict[str, Any] = {
            **vars(self),
            "lengths": self.lengths._asdict(),
            "decoding": self.decoding.write(folder),
        }
        if not self.without_eos:
            del fields["without_eos"]
        write_json(folder / INFERENCE_FILE, {"format_version": FORMAT_VERSION, **fields})
