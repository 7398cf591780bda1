"""Branches and loops that stay inside a graph."""
