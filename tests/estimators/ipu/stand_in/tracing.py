"""The one traced forward pass, in which the rules about a graph are checked, and the annotations that feed it."""

import contextlib
import enum
import json
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from tests.estimators.ipu.stand_in.machine import Error

MatMulSerializationMode = enum.Enum("MatMulSerializationMode", "InputChannels ReducingDim OutputChannels")

_OPS = json.loads(Path(__file__).with_name("supported-ops.json").read_text())
_SUPPORTED, _CONSTANT_ONLY = set(_OPS["aten"]), set(_OPS["notes"]["constant_only"])
_HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_WIDENED = {"mm", "bmm"}  # Joined by each op that this torch turns out to lack in float16.
_active = []  # The trace in progress, if any.


def _tensors(*values):
    return [value for value in tree_flatten(values)[0] if isinstance(value, torch.Tensor)]


def _storage(tensor):
    """Views share one, so a view of a weight counts as the weight."""
    return tensor.untyped_storage().data_ptr()


class Trace(TorchDispatchMode):
    def __init__(self, model, inputs):
        super().__init__()
        self.blocks = []  # (name, IPU), in the order entered.
        self.ipu = 0
        self.ops = []
        self.users = {}  # A weight's name -> the IPUs that read it.
        self.written = set()  # Buffers changed in place.
        self.losses = []  # (kind, shape, the earlier losses that it reads)
        self.checkpoints = 0
        self.serialized = []
        self.paused = False
        self._alive = [*inputs, *model.parameters(), *model.buffers()]  # So that no address is used twice.
        self._weights = {_storage(weight): name for name, weight in model.named_parameters()}
        self._buffers = {_storage(buffer): name for name, buffer in model.named_buffers()}
        # What each tensor on the device depends on: "data", and the numbers of losses.
        self._sources = {_storage(tensor): {"data"} for tensor in self._alive}
        self._sources.update({_storage(buffer): set() for buffer in model.buffers() if not buffer.is_floating_point()})
        self._check_types(self._alive)

    def run(self, model, inputs):
        before = dict(model.named_buffers())
        _active.append(self)
        try:
            with half_arithmetic(model), _Calls(self), self:
                model(*inputs)
        finally:
            _active.pop()
        for name, buffer in model.named_buffers():
            if buffer is not before.get(name):
                raise Error(f"Buffer {name} is reassigned in forward. Change it in place")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, tensors = func.overloadpacket.__name__, _tensors(args, kwargs)
        if not self.paused:
            self._check_op(name, args, tensors)
        result = func(*args, **(kwargs or {}))
        sources = self._sources_of(tensors)
        for tensor in _tensors(result):
            self._alive.append(tensor)
            self._sources[_storage(tensor)] = sources | self._sources.get(_storage(tensor), set())
        self._check_types(_tensors(result))
        self.ops.append(name)
        return result

    def add_loss(self, kind, loss):
        sources = self._sources[_storage(loss)]
        self.losses.append((kind, loss.shape, sources - {"data"}))
        self._sources[_storage(loss)] = sources | {len(self.losses) - 1}

    def check_loss(self):
        read = set().union(*(earlier for _, _, earlier in self.losses))
        final = [loss for number, loss in enumerate(self.losses) if number not in read]
        if len(final) != 1:
            raise Error(f"A training graph must have exactly one final loss, not {len(final)}")
        if final[0][0] != "identity_loss":
            raise Error("Training would start from the raw cross entropy. Pass the result through identity_loss")
        if final[0][1] != ():
            raise Error("The loss must be a scalar")

    def _check_op(self, name, args, tensors):
        if self.ipu is None:
            raise Error(f"{name} is outside every Block")
        if name not in _SUPPORTED and (name not in _CONSTANT_ONLY or "data" in self._sources_of(tensors)):
            raise Error(f"Unsupported op: aten::{name}")
        if name.startswith("index") and any(index.dtype == torch.bool for index in _tensors(args[1])):
            raise Error("Unsupported op: indexing with a boolean mask")
        for tensor in tensors:
            if _storage(tensor) not in self._sources and tensor.dim() and name != "lift_fresh":
                raise Error(f"{name} reads a tensor that is still on the CPU. Make it a buffer")
            if _storage(tensor) in self._weights:
                self.users.setdefault(self._weights[_storage(tensor)], set()).add(self.ipu)
        if name.endswith("_") and _storage(args[0]) in self._buffers:
            self.written.add(self._buffers[_storage(args[0])])

    def _sources_of(self, tensors):
        return set().union(*(self._sources.get(_storage(tensor), ()) for tensor in tensors))

    @staticmethod
    def _check_types(tensors):
        if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
            raise Error("An IPU has no bfloat16")


class _Calls(TorchFunctionMode):
    """The rules about calls that never reach the dispatcher, or that reach it in pieces."""

    def __init__(self, trace):
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _HOST_READS:
            raise Error(f"The host can't read a tensor while tracing ({name})")
        if name == "as_tensor" and not isinstance(args[0], torch.Tensor):
            raise Error("torch.as_tensor makes a tensor that is still on the CPU")
        is_loss = name in ("cross_entropy", "nll_loss")
        if is_loss and (kwargs.get("label_smoothing") or kwargs.get("weight") is not None):
            raise Error("Unsupported op: cross entropy with label_smoothing or weight")
        if not is_loss:
            return func(*args, **kwargs)
        self._trace.paused = True  # poptorch takes it whole.
        loss = func(*args, **kwargs)
        self._trace.paused = False
        self._trace.add_loss(name, loss)
        return loss


class _HalfArithmetic(TorchDispatchMode):
    """Computes in float32 and rounds each result, where a CPU's float16 is slow or missing."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name not in _WIDENED:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if "not implemented for 'Half'" not in str(error):
                    raise
                _WIDENED.add(name)
        is_half = [getattr(arg, "dtype", None) == torch.float16 for arg in args]
        if name in ("mm", "bmm") and is_half[0] != is_half[1]:
            raise Error(f"{name} mixes float16 and float32")
        if not any(is_half):
            return func(*args, **kwargs)
        args = [torch.float32 if arg is torch.float16 else arg for arg in args]  # As softmax's backward op is told.
        result = func(*(arg.float() if half else arg for arg, half in zip(args, is_half)), **kwargs)
        if isinstance(result, tuple):  # A norm also returns its statistics, and a backward op several gradients.
            return tuple(x if x is None else x.half() for x in result)
        return args[0].copy_(result) if name.endswith("_") else result.half()


def half_arithmetic(model):
    is_half = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    return _HalfArithmetic() if is_half else contextlib.nullcontext()


class Block:
    def __init__(self, user_id, ipu_id):
        if not isinstance(user_id, str) or not isinstance(ipu_id, int):
            raise Error(f"A block has a string for its name and an int for its IPU, not {user_id!r} and {ipu_id!r}")
        self._block = (user_id, ipu_id)

    def __call__(self, *hook_arguments):
        for trace in _active:
            trace.blocks.append(self._block)
            trace.ipu = self._block[1]

    __enter__ = __call__

    def __exit__(self, *error):
        for trace in _active:
            trace.ipu = None


def BeginBlock(layer_to_call, user_id, ipu_id):
    if any(isinstance(hook, Block) for hook in layer_to_call._forward_pre_hooks.values()):
        raise Error("This module is already in a block")
    layer_to_call.register_forward_pre_hook(Block(user_id, ipu_id))
    return layer_to_call


def identity_loss(x, reduction):
    loss = {"none": torch.clone, "sum": torch.sum, "mean": torch.mean}[reduction](x)
    for trace in _active:
        trace.add_loss("identity_loss", loss)
    return loss


def recomputationCheckpoint(tensor, /):
    if not torch.is_tensor(tensor):
        raise Error("Checkpoint each tensor by itself: a tuple of one comes back split into rows")
    for trace in _active:
        trace.checkpoints += 1
    return tensor


def serializedMatMul(lhs, rhs, mode, factor):
    if not isinstance(mode, MatMulSerializationMode) or not isinstance(factor, int):
        raise Error(f"Expected a MatMulSerializationMode and an int, not {mode!r} and {factor!r}")
    axis = {"InputChannels": lhs.shape[-2], "ReducingDim": lhs.shape[-1], "OutputChannels": rhs.shape[-1]}[mode.name]
    if factor < 1 or axis % factor:
        raise Error(f"A serialization factor of {factor} doesn't divide {axis}")
    for trace in _active:
        trace.serialized.append(factor)
    return lhs @ rhs
