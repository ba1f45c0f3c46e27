"""Executors. The device has a model of its own, copied at compilation, which changes only through explicit calls."""

import copy
import hashlib
import itertools
import sys
from pathlib import Path

import torch

from tests.estimators.ipu.stand_in import machine, optim
from tests.estimators.ipu.stand_in.machine import Error
from tests.estimators.ipu.stand_in.options import AutoStage, Options, OutputMode, ReductionType, ShardedExecution
from tests.estimators.ipu.stand_in.tracing import Trace, half_arithmetic

_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}


class _Stale(torch.nn.Parameter):
    """What a host's weight becomes while the device has a newer one."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise Error("The host's weights are stale. Call copyWeightsToHost")


def _copy(model, *shared):
    """A model may well refer to poptorch, and a Python module can't be copied."""
    return copy.deepcopy(model, {id(value): value for value in (sys.modules[__package__], *shared)})


def _form(value):
    return (value.shape, value.dtype) if torch.is_tensor(value) else value


class _Executor:
    def __init__(self, model, options):
        options = options or Options()
        if not isinstance(options, Options):
            raise Error(f"Invalid type for options: {type(options)}")
        options.values.frozen = True
        self.options, self.trace, self.cache_hit, self.calls = options.values, None, False, 0
        self._host, self._replicas, self._seed = model, [], 0

    def compile(self, *inputs):
        options = self.options
        self.micro_batch = self._split(inputs)[0]
        self._forms = list(map(_form, inputs))
        self._hand_over_weights()
        scratch = _copy(self._host)
        self.trace = Trace(scratch, [value for value in self.micro_batch if torch.is_tensor(value)])
        with torch.random.fork_rng(devices=[]):
            self.trace.run(scratch, self.micro_batch)
        self._check_graph()
        self.ipus = self._count_ipus()
        self._use_cache()
        if not options.offline:
            self._acquire()
        device = _copy(self._host)
        self._replicas = [device, *(_copy(device, *device.parameters()) for _ in range(options.replicas - 1))]
        machine.compiled.append(self)
        if not options.offline:
            self._on_attach()

    def __call__(self, *inputs):
        if self.options.offline:
            raise Error("An offline target can't run")
        if not self._replicas:
            self.compile(*inputs)
        if not self.isAttachedToDevice():
            self.attachToDevice()
        if list(map(_form, inputs)) != self._forms:
            raise Error(f"The inputs changed from {self._forms} to {list(map(_form, inputs))}. It doesn't recompile")
        if self._versions() != self._sent_versions:
            raise Error("The host's weights changed, and were never sent. Call copyWeightsToDevice")
        self.calls += 1
        with torch.random.fork_rng(devices=[]), half_arithmetic(self._replicas[0]):
            torch.default_generator.manual_seed(self._seed)
            outputs = [output.detach().reshape(output.shape or [1]) for output in self._run(self._split(inputs))]
        self._seed += 1
        replicas, mode = self.options.replicas, self.options.output_mode or self.default_output_mode
        if mode == OutputMode.Sum:
            outputs = [sum(outputs[replica::replicas]) for replica in range(replicas)]
        joined = torch.cat(outputs[-replicas:] if mode == OutputMode.Final else outputs)
        return joined.to(_NARROWED.get(joined.dtype, joined.dtype))

    def isAttachedToDevice(self):
        return self in machine.held

    def attachToDevice(self):
        self._check_compiled()
        if self.isAttachedToDevice() or self.options.offline:
            raise Error("Already attached, or offline")
        self._acquire()
        self._on_attach()

    def detachFromDevice(self):
        self._check_attached()
        self._on_detach()
        del machine.held[self]

    def copyWeightsToDevice(self):
        self._check_attached()
        for replica in self._replicas:
            replica.load_state_dict(self._host.state_dict())
        self._sent_versions = self._versions()

    def copyNamedBuffersToDevice(self):
        self._check_attached()
        if not self.options.updatable:
            raise Error("No buffer was named in updatableNamedBuffers")
        for replica, name in itertools.product(self._replicas, self.options.updatable):
            replica.get_buffer(name).copy_(self._host.get_buffer(name))  # Every replica gets the same.
        self._sent_versions.update({name: self._versions()[name] for name in self.options.updatable})

    def destroy(self):
        if self.isAttachedToDevice():
            self.detachFromDevice()
        self._replicas = []

    def _set_seed(self, state):
        self._check_compiled()
        if not isinstance(state, list) or not all(isinstance(number, int) and number >= 0 for number in state):
            raise Error(f"rng_state must be a list of unsigned integers, not {state!r}")
        self._seed = state[0]

    rng_state = property(lambda self: [self._seed], _set_seed)

    def _split(self, inputs):
        """In poptorch's order: by device iteration, then accumulation, then replica."""
        count = self.options.iterations * self.options.accumulation * self.options.replicas
        if any(torch.is_tensor(value) and (len(value) if value.dim() else 1) % count for value in inputs):
            raise Error(f"Every input's first axis must be a multiple of {count}")
        return list(zip(*(x.chunk(count) if torch.is_tensor(x) and x.dim() else [x] * count for x in inputs)))

    def _forward(self, index, inputs):
        replica = self._replicas[index % len(self._replicas)]
        constants = {name: buffer.clone() for name, buffer in replica.named_buffers() if not buffer.is_floating_point()}
        output = replica(*inputs)
        for name, value in constants.items():  # An integer buffer is compiled in, and forgets its updates.
            replica.get_buffer(name).data.copy_(value)
        return output

    def _hand_over_weights(self):
        tensors = [*self._host.parameters(), *self._host.buffers()]
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise Error("A weight isn't contiguous. poptorch would copy its raw bytes")
        if file := self.options.popart.get("saveInitializersToFile"):
            if not Path(file).parent.is_dir():
                raise Error(f"The folder of {file} doesn't exist")
            Path(file).touch()
        elif sum(tensor.numel() * tensor.element_size() for tensor in tensors) >= machine.protobuf_bytes:
            raise Error("The weights exceed a protobuf's 2 GB. Set saveInitializersToFile")

    def _check_graph(self):
        options, trace = self.options, self.trace
        if trace.written and options.replicas > 1 and options.broadcast_buffers:
            raise Error("Replicas can't broadcast a buffer that changes. Call broadcastBuffers(False)")
        if trace.written and options.iterations > 1:
            raise Error("Device iterations would share one cache")
        if options.offline and options.ipu_model:
            raise Error("An offline target and the IPU Model exclude each other")
        self.route = [ipu for ipu, _ in itertools.groupby([0, *(ipu for _, ipu in trace.blocks)])]
        if isinstance(options.strategy, ShardedExecution):
            return
        names = [name for name, _ in trace.blocks]
        stages = self.route if options.strategy.auto_stage == AutoStage.SameAsIpu else list(map(names.index, names))
        if stages != sorted(stages):
            raise Error(f"The pipeline falls back into an earlier stage: {trace.blocks}")
        for name, ipus in trace.users.items():
            if len(ipus) > 1:
                raise Error(f"{name} is used on IPUs {sorted(ipus)}. In a pipeline, its users must share one")
        self._check_depth(len(self.route))

    def _count_ipus(self):
        options = self.options
        used = (max(self.route) + 1) * options.replicas
        rounded = used if options.offline or options.ipu_model else 2 ** (used - 1).bit_length()
        if used > 64:
            raise Error("One process gets at most 64 IPUs")
        if rounded != used and not options.round_ipus:
            raise Error(f"{used} IPUs is not a power of two")
        if rounded % options.replicas:
            raise Error(f"{rounded} IPUs aren't divisible among {options.replicas} replicas")
        if (machine.instances > 1 or options.pod_ipus) and options.pod_ipus != rounded:
            raise Error(f"Under poprun, a graph needs popdist's options, and all of the instance's {machine.ipus} IPUs")
        return rounded

    def _use_cache(self):
        if not self.options.cache or self.options.ipu_model:
            return
        ignored = ("offline", "strategy", "optimizer_location")
        settings = {name: value for name, value in vars(self.options).items() if name not in ignored}
        settings["popart"] = {**settings["popart"], "saveInitializersToFile": None}  # PopART never sees this option.
        key = repr((self.trace.ops, self.trace.blocks, self._forms, settings, self.ipus))
        path = Path(self.options.cache) / hashlib.sha256(key.encode()).hexdigest()
        self.cache_hit = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def _acquire(self):
        machine.acquire(self, 0 if self.options.ipu_model else self.ipus)

    def _versions(self):
        with torch._C.DisableTorchFunction():
            return {name: x._version for name, x in [*self._host.named_parameters(), *self._host.named_buffers()]}

    def _on_attach(self):
        self.copyWeightsToDevice()

    def _on_detach(self):
        pass

    def _check_compiled(self):
        if not self._replicas:
            raise Error("Not compiled, or destroyed")

    def _check_attached(self):
        self._check_compiled()
        if not self.isAttachedToDevice():
            raise Error("Not attached")


class inferenceModel(_Executor):
    default_output_mode = OutputMode.All

    def __init__(self, model, options=None):
        super().__init__(model, options)
        if self.options.accumulation != 1:
            raise Error("Inference needs a gradient accumulation of 1")

    def _check_depth(self, stages):
        if self.options.iterations < stages:
            raise Error(f"Pipelined inference needs at least {stages} device iterations")

    def _run(self, micro_batches):
        with torch.no_grad():
            return list(itertools.starmap(self._forward, enumerate(micro_batches)))


class trainingModel(_Executor):
    default_output_mode = OutputMode.Final

    def __init__(self, model, options, optimizer):
        if not isinstance(optimizer, optim.Optimizer):
            raise Error(f"Unsupported optimizer: {type(optimizer).__name__}")
        if getattr(model, "is_wrapped", False):
            raise Error("This model is already wrapped for training. Call destroy")
        super().__init__(model, options)
        model.is_wrapped = True
        self.optimizer = optimizer
        self._told = optimizer.hyperparameters()  # What setOptimizer last saw.
        self._in_force = dict(self._told)  # What the device uses.
        trained = set(map(id, optimizer.weights()))
        weights = {name: weight for name, weight in model.named_parameters() if id(weight) in trained}
        if len(weights) < len(trained):
            raise Error("The optimizer has a parameter that the model lacks")
        self._clipping_dtype = optimizer.clipping_dtype() if optimizer.max_grad_norm else None
        decays = {id(w): group["weight_decay"] for group in optimizer.param_groups for w in group["params"]}
        self._decays = {name: decays[id(weight)] for name, weight in weights.items()}
        self._slots = {name: optimizer.slots(weight) for name, weight in weights.items()}

    def setOptimizer(self, optimizer):
        """Sends only what differs from the last time, and then any state that was loaded."""
        optimizer.check_groups()
        changes = {name: value for name, value in optimizer.hyperparameters().items() if value != self._told[name]}
        if compiled_in := set(changes) - optimizer.changeable:
            raise Error(f"{compiled_in} was compiled in, and can't change")
        self._told.update(changes)
        self._in_force.update(changes)
        if self.isAttachedToDevice() and optimizer.unsent:
            self._write_state()

    def copyWeightsToHost(self):
        self._check_attached()
        self._mark_host(torch.nn.Parameter)
        self._host.load_state_dict(self._replicas[0].state_dict())
        self._sent_versions = self._versions()

    def destroy(self):
        if self._replicas:  # Otherwise poptorch does nothing, and the model stays wrapped.
            super().destroy()
            self._host.is_wrapped = False

    def _check_graph(self):
        super()._check_graph()
        self.trace.check_loss()

    def _check_depth(self, stages):
        if self.options.accumulation < 2 * stages - 1:
            raise Error(f"This pipeline needs a gradient accumulation of at least {2 * stages - 1}")

    def _run(self, micro_batches):
        if self.optimizer.unsent:
            self._write_state()
        if self._in_force != self.optimizer.hyperparameters():
            raise Error(f"The host's rate was never sent, or was overwritten: the device has {self._in_force}")
        weights = {name: self._replicas[0].get_parameter(name) for name in self._slots}
        per_step, scaling = self.options.accumulation * self.options.replicas, self.optimizer.loss_scaling
        share = 1 / per_step if self.options.reduction == ReductionType.Mean else 1
        losses, totals = [], [0] * len(weights)
        for index, inputs in enumerate(micro_batches):
            losses.append(self._forward(index, inputs))
            gradients = torch.autograd.grad(losses[-1] * scaling, list(weights.values()))
            totals = [
                (total + new.float() * share).to(self.optimizer.accum_type) for total, new in zip(totals, gradients)
            ]
            if len(losses) % per_step == 0:
                self._update(weights, [total.float() / scaling for total in totals])
                totals = [0] * len(weights)
        self._mark_host(_Stale)
        return losses

    @torch.no_grad()
    def _update(self, weights, gradients):
        for gradient in gradients if machine.instances > 1 else ():  # Replicas are reduced over the whole pod.
            torch.distributed.all_reduce(gradient)
            gradient /= machine.instances if self.options.reduction == ReductionType.Mean else 1
        if limit := self.optimizer.max_grad_norm:
            norm = sum(gradient.square().sum() for gradient in gradients).to(self._clipping_dtype).float().sqrt()
            gradients = [gradient * (limit / norm.clamp(min=limit)) for gradient in gradients]
        for (name, weight), gradient in zip(weights.items(), gradients):
            settings = {**self._in_force, "weight_decay": self._decays[name]}
            direction = self.optimizer.direction(weight.float(), gradient, self._slots[name], settings)
            exact = weight.float() - self._in_force["lr"] * direction
            if self.options.stochastic_rounding and weight.dtype == torch.float16:
                spacing = 2 ** (exact.abs().clamp(min=2**-14).log2().floor() - 10)
                exact = (exact.double() / spacing + torch.rand_like(exact)).floor() * spacing
            weight.copy_(exact)

    def _mark_host(self, kind):
        for weight in self.optimizer.weights():
            weight.__class__ = kind

    def _state(self):
        return {f"{slot}___{name}": tensor for name, slots in self._slots.items() for slot, tensor in slots.items()}

    def _read_state(self):
        state = {name: tensor.clone() for name, tensor in self._state().items()}
        self.optimizer.saved = {"ipu_state": state, "ipu_param": dict(self._in_force)}

    def _write_state(self):
        saved, self.optimizer.unsent = self.optimizer.saved, False
        for name, tensor in self._state().items():
            if _form(saved["ipu_state"].get(name)) != _form(tensor):
                raise Error(f"The state's {name} is missing or has another form. poptorch would copy its raw bytes")
            tensor.copy_(saved["ipu_state"][name])
        self._in_force.update(saved["ipu_param"])  # The old rate comes back with the state.

    def _on_attach(self):
        super()._on_attach()
        self.optimizer.read_device = self._read_state
        if self.optimizer.saved["ipu_state"] is not None:
            self._write_state()

    def _on_detach(self):
        self.copyWeightsToHost()
        self.optimizer.state_dict()
        self.optimizer.read_device = None
