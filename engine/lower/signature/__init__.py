"""Turns a traced program's arguments, results and state into the graph's inputs and outputs."""
