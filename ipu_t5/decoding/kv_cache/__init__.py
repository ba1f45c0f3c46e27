"""KV caches: one for each kind of device, since each pays for something else."""
