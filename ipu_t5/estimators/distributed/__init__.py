"""Several processes under torchrun: data parallelism, sharding and pipelines."""
