"""Derivatives: tapes, tangents, and one VJP rule for each op."""

from pullback._transforms.autodiff import rules as rules  # It fills the table that tapes read.
