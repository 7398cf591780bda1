"""Back ends, each of which turns a graph into something that runs."""
