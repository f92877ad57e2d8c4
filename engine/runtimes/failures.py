"""How a graph's own checks are named, and how ONNX Runtime's errors become ours."""

from __future__ import annotations

import re

from engine.errors import Code, GraphferryError, summarise

_CHECK = re.compile(r"Name:'check_\d+ (invalid_input|model_failed): (.*?)' Status Message:", re.DOTALL)
_NODE = re.compile(r".*while running (\w+) node\. Name:'(.*?)' Status Message: (.*)", re.DOTALL)


class CheckFailedError(GraphferryError):
    """The graph refused its input on purpose."""


def check_name(unique: str, code: Code, message: str) -> str:
    return f"{unique} {code.value}: {message}"


def explain(error: Exception) -> GraphferryError:
    text = str(error)
    if check := _CHECK.search(text):
        return CheckFailedError(Code(check[1]), f"The model refused this input: {check[2].rstrip('.')}.")
    if isinstance(error, MemoryError) or re.search(r"Failed to allocate memory|bad_alloc", text):
        return GraphferryError(Code.LIMIT_EXCEEDED, "The model ran out of memory on this input. Send a smaller one.")
    where = ""
    if node := _NODE.match(text):
        where, error = f" at the {node[1]} node {node[2]!r}", RuntimeError(node[3])
    return GraphferryError(
        Code.MODEL_FAILED,
        f"The model failed{where}: {summarise(error)}. Check the input's sizes and values against the model.",
    )
