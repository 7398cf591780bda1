"""Turning a call of Python code into a graph, and writing its changes back."""
