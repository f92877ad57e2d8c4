"""The edges of a traced program: its arguments, results and state as the graph's inputs and outputs."""
