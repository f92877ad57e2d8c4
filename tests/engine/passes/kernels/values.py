"""Inputs for the audit: each dtype's extremes, long axes, and sizes on both sides of a vector register's."""

import numpy as np
import torch

SHAPES = [(1, 1), (1, 3), (5, 9), (40, 33), (64, 2)]
IMAGES = [(1, 1, 4, 4), (2, 16, 6, 7), (2, 3, 5, 34)]


def _is_float(dtype):
    return "float" in dtype.name


def ordinary(dtype, shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * (1 if _is_float(dtype) else 9)).astype(dtype)


def extreme(dtype, shape, seed=0):
    """Floats with NaN and infinities among them. Integers of the whole range, past 2^31, and close together past 2^53."""
    random = np.random.default_rng(seed)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if _is_float(dtype):
        x = ordinary(dtype, shape, seed)
        x.flat[random.integers(x.size, size=3 + x.size // 50)] = np.resize([np.inf, -np.inf, np.nan], 3 + x.size // 50)
        return x
    limits = np.iinfo(dtype)
    x = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    if limits.bits < 64:
        return x
    return [x, x % 2**32, x % 100 + 2**60][seed % 3]


def each(*rest, count=1, shapes=SHAPES, values=extreme):
    """`count` tensors of each shape, and then `rest`, where a function is called with the dtype."""

    def draw(dtype):
        for seed in range(3 * len(shapes)):
            tensors = [values(dtype, shapes[seed // 3], seed + 3 * number) for number in range(count)]
            yield *tensors, *(x(dtype) if callable(x) else x for x in rest)

    return draw


def sweep(low=-np.inf, high=np.inf):
    """Every magnitude, densely where exponentials overflow, and the zeros of sine and cosine."""

    def draw(dtype):
        limits = torch.finfo(getattr(torch, dtype.name))
        sizes = np.concatenate([
            np.geomspace(limits.smallest_normal, limits.max / 1.01, 500), np.linspace(0, 110, 441), np.linspace(700, 750, 51),
            np.arange(1, 20) * np.pi / 2, 1 - np.geomspace(limits.eps, 0.1, 9), 1 + np.geomspace(limits.eps, 0.1, 9), [np.inf, np.nan],
        ])  # fmt: skip
        x = np.concatenate([sizes, -sizes])
        x = x[~((x < low) | (x > high))].astype(dtype)
        return [(x,), (x[-3:],)]

    return draw


def flat(*shapes, rest=(), value=0.1):
    """Equal terms are the worst case for a sum, since they all round the same way."""
    return lambda dtype: [
        (np.full(shape, value, dtype), *(x(dtype) if callable(x) else x for x in rest)) for shape in shapes
    ]


def striped(*shapes, rest=(), low=0.7, high=0.9):
    def draw(dtype):
        for x, *others in flat(*shapes, rest=rest, value=low)(dtype):
            yield x.copy(), *others
            x[..., ::3] = high
            yield x, *others

    return draw


def long_tail(dtype, length):
    """Logits whose sum of exponentials loses its whole tail in float32, at any vector width.

    Each of a kernel's partial sums, up to 64 of them, starts at 1 or more, and exp(-17) is under half a step of that.
    """
    x = np.full((1, length), -17, dtype)
    x[:, :64] = 0
    return x


def with_empty_windows(dtype):
    for (x,) in each(shapes=IMAGES)(dtype):
        x[0, 0, :2] = -np.inf
        x[-1, -1] = torch.finfo(getattr(torch, dtype.name)).min
        yield (x,)
    yield (np.full((1, 2, 4, 4), -np.inf, dtype),)
