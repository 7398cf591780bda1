"""`compile`: trace a function once, and replay its graph for as long as its guards hold."""
