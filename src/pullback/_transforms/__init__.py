"""Functions of functions: `compile`, derivatives, control flow and `checkpoint`."""
