"""Optimizers as poptorch has them: settings on the host, and PopART's formulas on the device."""

from types import MappingProxyType as Frozen

import torch

from tests.estimators.ipu.stand_in.machine import Error


class Optimizer:
    """Settings that are given stay changeable. The rest are compiled in."""

    def __init__(self, params, loss_scaling=1.0, accum_type=torch.float32, max_grad_norm=None, **given):
        if unknown := set(given) - {*self.defaults, *self.fixed}:
            raise TypeError(f"Unexpected arguments: {unknown}")
        given = {name: value for name, value in given.items() if value is not None}
        if not isinstance(given.get("betas", ()), tuple):
            raise Error("betas must be a tuple")
        self.loss_scaling, self.accum_type, self.max_grad_norm = loss_scaling, accum_type, max_grad_norm
        self.types = {name: given.pop(name, default) for name, default in self.fixed.items()}
        self.changeable = set(given)
        params = list(params)
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        self.param_groups = [{**self.defaults, **given, **group} for group in groups]
        self.saved = {"ipu_state": None, "ipu_param": None}
        self.unsent = False  # Whether `saved` was loaded, and has yet to reach the device.
        self.read_device = None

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
    fixed = Frozen({"use_combined_accum": False})

    def slots(self, weight):
        return {"Accl": torch.zeros(weight.shape)} if "momentum" in self.changeable else {}

    def direction(self, weight, gradient, slots, settings):
        step = gradient + settings["weight_decay"] * weight
        if slots:  # The velocity is kept scaled.
            step = slots["Accl"].mul_(settings["momentum"]).add_(step * self.loss_scaling) / self.loss_scaling
        return step


class AdamW(Optimizer):
    defaults = Frozen({"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01})
    fixed = dict.fromkeys(["first_order_momentum_accum_type", "second_order_momentum_accum_type"], torch.float32)

    def slots(self, weight):
        first, second = (torch.zeros(weight.shape, dtype=dtype) for dtype in self.types.values())
        return {"Accl1": first, "Accl2": second, "Step": torch.zeros(())}

    def direction(self, weight, gradient, slots, settings):
        step, corrected = float(slots["Step"].add_(1)), []
        for moment, beta, value in zip((slots["Accl1"], slots["Accl2"]), settings["betas"], (gradient, gradient**2)):
            moment.copy_(beta * moment.float() + (1 - beta) * value)
            corrected.append(moment.float() / (1 - beta**step))
        return corrected[0] / (corrected[1].sqrt() + settings["eps"]) + settings["weight_decay"] * weight


class LAMB(AdamW):
    defaults = Frozen({**AdamW.defaults, "max_weight_norm": 65500.0})

    def direction(self, weight, gradient, slots, settings):
        step = super().direction(weight, gradient, slots, settings)
        size, step_size = min(float(weight.norm()), settings["max_weight_norm"]), float(step.norm())
        return step * (size / step_size if size and step_size else 1)
