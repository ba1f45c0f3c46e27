"""The pretend machine: its IPUs, and a record of what was compiled on it."""

ipus = 16
instances = 1  # Under poprun. Each has `ipus` of its own.
protobuf_bytes = 2**31  # The most that an ONNX model can hold.
held = {}  # The IPUs that each attached executor holds.
compiled = []  # Every executor that has compiled, in order.


class Error(Exception):
    pass


def reset(count=16):
    global ipus
    ipus = count
    held.clear()
    compiled.clear()


def acquire(executor, count):
    if sum(held.values()) + count > ipus:
        raise Error(f"Failed to acquire {count} IPU(s)")
    held[executor] = count


def ipuHardwareIsAvailable(num_ipus=1):
    if not isinstance(num_ipus, int) or num_ipus < 0:
        raise TypeError(f"num_ipus must be an unsigned integer, not {num_ipus!r}")
    return num_ipus <= ipus


def ipuHardwareVersion():
    assert ipus, "There is no IPU"
    return 2
