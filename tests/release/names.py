"""What a dotted name stands for, and how it is called."""

import importlib
import inspect


def find(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        parent, _, last = name.rpartition(".")
        return getattr(find(parent), last)


def signature(thing):
    """The signature, without `self`. None for what isn't called, or has no constructor of its own."""
    if inspect.isclass(thing):  # For the class itself, `inspect` would read gin's metaclass.
        thing = thing.__new__ if hasattr(thing, "_fields") else thing.__init__
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return None
    parameters = inspect.signature(thing).parameters
    return inspect.Signature([each for name, each in parameters.items() if name not in ("self", "cls", "_cls")])
