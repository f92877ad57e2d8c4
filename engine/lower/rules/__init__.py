"""The rules, a file for each family of operators. Importing this package fills the table."""

from engine.lower.rules import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    creation,
    indexing,
    joining,
    logic,
    matmul,
    normalisation,
    padding,
    pooling,
    random,
    recurrent,
    reductions,
    scatter,
    transcendental,
    views,
)
