"""Finds the inputs and outputs of a program, and an example to call it with."""
