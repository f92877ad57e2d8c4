"""The backward pass of a gradient model. Importing this package registers its derivatives."""

from engine.lower.autodiff import control_flow, layers, recurrent, selections  # noqa: F401
