"""Pending work, the transaction that undoes a failed step, and steps that update in place."""
