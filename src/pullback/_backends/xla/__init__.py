"""The XLA back end: graphs lowered to JAX, for GPUs and TPUs. Importing any part imports JAX."""
