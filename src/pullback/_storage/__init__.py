"""Stored files: one container format, and folders on a disk or in any fsspec store."""
