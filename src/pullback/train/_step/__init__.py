"""The work on one batch. It changes only tensors, so a replay may skip any of it."""
