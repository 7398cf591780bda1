"""Whole layers, which a back end or an exporter may take as one op."""
