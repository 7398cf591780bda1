"""Loading batches ahead of their use, in threads, forked processes or spawned processes."""
