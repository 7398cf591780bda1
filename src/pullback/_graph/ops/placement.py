"""Ops that cross devices and processes."""
