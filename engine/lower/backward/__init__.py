"""The backward pass of a gradient model. Importing this package fills its tables."""

from engine.lower.backward import flow, layers, recurrent, selections  # noqa: F401
