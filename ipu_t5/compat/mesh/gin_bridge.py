"""The bridge between Mesh's bindings, which are data here, and the gin of this process.

A notebook may bind Mesh's names in gin itself, so each has an empty configurable to bind to. A gin file may also
configure real ones: the user's own, the preprocessors and the estimators.
"""

from __future__ import annotations

import contextlib
import io
import re
from pathlib import Path
from typing import IO, Any, Iterable, Iterator

import gin

from ipu_t5.checkpoints.gin_parser import Binding, Bindings, Macro, Reference, map_leaves, read_text
from ipu_t5.compat.mesh import binding_rules, bundled_gin_files
from ipu_t5.compat.mesh.gin_reader import built_in_text
from ipu_t5.compat.released_models import is_in_cloud
from ipu_t5.config import gin_internals
from ipu_t5.config.gin_files import MODULE, gin_errors, reading, users_file
from ipu_t5.core.errors import UserError

_TRANSFORMER = "mesh_tensorflow.transformer"
_UTILS = f"{_TRANSFORMER}.utils"  # The module of all those that aren't listed.
_MODULES = {
    "mesh_tensorflow.optimize": "AdafactorOptimizer adafactor_decay_rate_pow",
    "mesh_tensorflow.simd_mesh_impl": "SimdMeshImpl",
    f"{_TRANSFORMER}.dataset": "pack_dataset pack_or_pad",
    f"{_TRANSFORMER}.learning_rate_schedules": " ".join(binding_rules.SCHEDULE_ARGUMENTS),
    f"{_TRANSFORMER}.transformer": """Bitransformer Unitransformer LayerStack make_layer_stack make_bitransformer
        VocabEmbedding shift_targets sublayer_dropout sublayer_rms_norm sublayer_call_layer sublayer_residual""",
    f"{_TRANSFORMER}.transformer.Bitransformer": "decode",
    f"{_TRANSFORMER}.transformer.Unitransformer": "sample_autoregressive",
    f"{_TRANSFORMER}.transformer_layers": """SelfAttention EncDecAttention DenseReluDense LocalSelfAttention
        TalkingHeadsSelfAttention GeneralBilinearSelfAttention""",
    "t5.data.sentencepiece_vocabulary": "SentencePieceVocabulary",
    "t5.data.vocabularies": "Vocabulary",
    "t5.models.mesh_transformer": """mesh_train_dataset_fn mesh_eval_dataset_fn tsv_dataset_fn get_vocabulary
        get_sentencepiece_model_path""",
}
_MODULE_OF = {
    **dict.fromkeys(binding_rules.CONFIGURABLES, _UTILS),
    **{name: module for module, names in _MODULES.items() for name in names.split()},
}
_DEAD_IMPORT = re.compile(r"^import +(mesh_tensorflow|t5)\b.*", re.MULTILINE)


def users_bindings() -> list[Binding]:
    """The macros and Mesh bindings that the user has given to gin itself."""
    bindings = []
    for (scope, selector), arguments in gin_internals.current_bindings().items():
        module, _, name = selector.rpartition(".")
        for argument, value in arguments.items():
            if selector == gin_internals.MACRO_SELECTOR:
                bindings.append(Binding("", scope, "", map_leaves(gin_internals.as_data, value), "gin"))
            elif _MODULE_OF.get(name) == module:
                bindings.append(Binding(scope, selector, argument, map_leaves(gin_internals.as_data, value), "gin"))
    return bindings


def is_configurable(selector: str) -> bool:
    return bool(gin_internals.matching_selectors(selector))


def is_native(selector: str) -> bool:
    """Whether it is one of ipu_t5's own, such as an estimator."""
    return any(name.startswith(f"{MODULE}.") for name in gin_internals.matching_selectors(selector))


@contextlib.contextmanager
def applied(bindings: Bindings, real: Iterable[Binding]) -> Iterator[None]:
    """Gives gin the macros and the bindings of `real` configurables, and afterwards restores what it had."""
    before = gin_internals.current_bindings()
    try:
        with gin.unlock_config():
            for macro in (binding for binding in bindings if not binding.argument):
                with contextlib.suppress(ValueError, SyntaxError):  # It may name something that only Mesh has.
                    gin.parse_config(str(macro))
            for binding in real:
                with gin_errors(f"{binding} in {binding.source}"):
                    gin.parse_config(str(binding))
        yield
    finally:
        gin_internals.replace_bindings(before)


def evaluate(value: Any) -> Any:
    """Replaces references with the functions that they name, or with their results."""

    def evaluate_leaf(item: Any) -> Any:
        if not isinstance(item, (Reference, Macro)):
            return item
        with gin_errors(repr(item)):
            return gin_internals.evaluate(gin.config.parse_value(repr(item)))

    return map_leaves(evaluate_leaf, value)


def _is_meshs_file(name: str) -> bool:
    if Path(name).is_file():
        return bool(re.search(rb"^import +mesh_tensorflow", Path(name).read_bytes(), re.MULTILINE))
    return (name in bundled_gin_files.FILES and not users_file(name)) or name.startswith("gs://t5-data/")


@contextlib.contextmanager
def _open(name: str) -> Iterator[IO[str]]:
    is_local = not is_in_cloud(name) and Path(name).is_file()
    with reading(Path(name)):
        yield io.StringIO(_DEAD_IMPORT.sub("", read_text(Path(name))) if is_local else built_in_text(name))


def _register(name: str, module: str) -> None:
    def placeholder(**_: Any) -> None:
        raise UserError(f"{name} is Mesh TensorFlow's. Here it can be configured, but not called.")

    gin.register(name, module=module)(placeholder)


for _name, _module in _MODULE_OF.items():
    _register(_name, _module)
gin_internals.add_first_file_reader(_open, _is_meshs_file)  # Ahead of any that would open cloud storage.
