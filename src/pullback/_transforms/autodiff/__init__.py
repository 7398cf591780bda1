"""Derivatives: tapes, tangents, and one VJP rule for each op."""
