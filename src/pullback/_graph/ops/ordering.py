"""Ops that follow the order along an axis: sorts, searches and running totals."""
