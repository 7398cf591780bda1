"""The one intermediate representation: nodes, graphs, op schemas and passes."""
