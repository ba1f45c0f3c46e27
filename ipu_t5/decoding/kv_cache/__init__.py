"""KV caches: one for each kind of device, since each has another bottleneck."""
