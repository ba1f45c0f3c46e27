"""Optimizers as poptorch has them: settings on the host, and PopART's formulas on the device."""

import numbers
from types import MappingProxyType as Frozen

import torch

from tests.estimators.ipu.stand_in.machine import Error

_OPTIONAL_NUMBER = (int, float, type(None))
_MOMENT_TYPES = dict.fromkeys(["first_order_momentum_accum_type", "second_order_momentum_accum_type"], torch.float32)


class Optimizer:
    """Settings that are given stay changeable. The rest are compiled in."""

    def __init__(self, params, /, **given):
        fixed = {"loss_scaling": 1.0, "accum_type": torch.float32, **self.fixed}
        if unknown := set(given) - {*self.defaults, *fixed}:  # Even with a value of None.
            raise TypeError(f"Unexpected arguments: {unknown}")
        given = {name: value for name, value in given.items() if value is not None}
        self.max_grad_norm = None
        vars(self).update({name: given.pop(name, default) for name, default in fixed.items()})
        if any(getattr(self, name) not in (torch.float16, torch.float32) for name in fixed if name.endswith("_type")):
            raise Error("Accumulation types must be float16 or float32")
        if not isinstance(self.loss_scaling, numbers.Number) or not isinstance(self.max_grad_norm, _OPTIONAL_NUMBER):
            raise Error("loss_scaling and max_grad_norm must be numbers")
        if not isinstance(getattr(self, "use_combined_accum", False), bool):
            raise Error("use_combined_accum must be a bool")
        self.changeable = set(given)
        if not (params := list(params)):
            raise Error("The list of parameters is empty")
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        self.param_groups = [{**self.defaults, **given, **group} for group in groups]
        self.check_groups()
        self.saved = {"ipu_state": None, "ipu_param": None}
        self.unsent = False  # Whether `saved` was loaded, and has yet to reach the device.
        self.read_device = None

    def check_groups(self):
        if len(set(map(id, self.weights()))) < len(self.weights()):
            raise Error("A parameter is in more than one group")
        for group in self.param_groups:
            betas = group.get("betas", (0, 0))
            if not isinstance(betas, tuple) or len(betas) != 2:
                raise Error("betas must be a tuple of two")
            for name, value in [*group.items(), *(("betas", beta) for beta in betas)]:
                is_scalar = name != "params" and value is not betas
                if is_scalar and not (isinstance(value, numbers.Number) and value >= 0):
                    raise Error(f"{name} must be a number from 0 up, not {value!r}")

    def clipping_dtype(self):
        """The type that PopART sums the gradients' squares in."""
        raise Error("PopART would clip SGD's velocity, or a gradient that is still scaled")

    def weights(self):
        return [weight for group in self.param_groups for weight in group["params"]]

    def hyperparameters(self):
        return {name: value for name, value in self.param_groups[0].items() if name != "params"}

    def state_dict(self):
        if self.read_device and not self.unsent:
            self.read_device()
        return {**self.saved, "state": {}, "param_groups": [self.hyperparameters()]}

    def load_state_dict(self, state):
        if not {"ipu_state", "ipu_param"} <= set(state):
            raise Error("Only an IPU optimizer's state can be loaded")
        self.param_groups[0].update(state["param_groups"][0])
        self.saved, self.unsent = {key: state[key] for key in self.saved}, True


class SGD(Optimizer):
    defaults = Frozen({"lr": None, "momentum": 0.0, "weight_decay": 0.0})
    fixed = Frozen({"use_combined_accum": False, "max_grad_norm": None})

    def slots(self, weight):
        return {"Accl": torch.zeros(weight.shape)} if "momentum" in self.changeable else {}

    def direction(self, weight, gradient, slots, settings):
        step = gradient + settings["weight_decay"] * weight
        if slots:  # The velocity is kept scaled.
            step = slots["Accl"].mul_(settings["momentum"]).add_(step * self.loss_scaling) / self.loss_scaling
        return step


class AdamW(Optimizer):
    defaults = Frozen({"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01})
    fixed = Frozen({**_MOMENT_TYPES, "max_grad_norm": None})

    def clipping_dtype(self):
        is_cast = all(getattr(self, name) == torch.float32 for name in _MOMENT_TYPES)
        return torch.float32 if is_cast else self.accum_type

    def slots(self, weight):
        first, second = (torch.zeros(weight.shape, dtype=getattr(self, name)) for name in _MOMENT_TYPES)
        return {"Accl1": first, "Accl2": second, "Step": torch.zeros(())}

    def direction(self, weight, gradient, slots, settings):
        step, corrected = float(slots["Step"].add_(1)), []
        for moment, beta, value in zip((slots["Accl1"], slots["Accl2"]), settings["betas"], (gradient, gradient**2)):
            moment.copy_(beta * moment.float() + (1 - beta) * value)
            corrected.append(moment.float() / (1 - beta**step))
        return corrected[0] / (corrected[1].sqrt() + settings["eps"]) + settings["weight_decay"] * weight


class LAMB(AdamW):
    defaults = Frozen({**AdamW.defaults, "max_weight_norm": 65500.0})
    fixed = _MOMENT_TYPES

    def direction(self, weight, gradient, slots, settings):
        step = super().direction(weight, gradient, slots, settings)
        size, step_size = min(float(weight.norm()), settings["max_weight_norm"]), float(step.norm())
        return step * (size / step_size if size and step_size else 1)
