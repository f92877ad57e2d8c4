"""The backward pass of a gradient model. Importing this package registers its derivatives."""

from engine.lower.autodiff import (
    control_flow,  # noqa: F401
    layers,  # noqa: F401
    recurrent,  # noqa: F401
    selections,  # noqa: F401
)
