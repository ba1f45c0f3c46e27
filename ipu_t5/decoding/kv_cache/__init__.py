"""KV caches: a paged one for CPUs and GPUs, and a static one for IPUs, which compile."""
