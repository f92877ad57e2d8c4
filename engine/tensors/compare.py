"""Whether two runs of one model gave the same result."""

from __future__ import annotations

import numpy as np

FLOAT_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def agree(got: object, expected: object, slack: float = 0.0) -> bool:
    """Whether two tensors are equal, with NaN and infinities in the same places.

    Floats may differ by `slack`, plus the dtype's tolerance relative to the element and to the mean magnitude.
    """
    if not isinstance(got, np.ndarray) or not isinstance(expected, np.ndarray):
        return False
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if (tolerance := FLOAT_TOLERANCES.get(expected.dtype.name)) is None:
        return bool(np.array_equal(got, expected))
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.abs(expected[np.isfinite(expected)])
    scale = float(finite.mean()) if finite.size else 0.0
    return bool(np.isclose(got, expected, tolerance, tolerance * scale + slack, equal_nan=True).all())
