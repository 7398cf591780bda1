"""Functions whose derivative is written by hand."""
