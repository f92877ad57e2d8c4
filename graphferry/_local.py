"""`convert`, which needs no server of the user's."""

from __future__ import annotations

import os
import secrets
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from graphferry._private_server import with_client
from graphferry._types import ConvertOptions, FilePath, Model, Result
from graphferry.errors import NotFoundError

if TYPE_CHECKING:
    from graphferry._client import Client

_unused: deque[tuple[int, str]] = deque()
"""The process and name of each model that has been garbage collected. Its next conversion deletes them."""


class ConvertedModel(Model):
    """A model in this process's private server."""

    def save(self, path: FilePath, *, checks: bool = True) -> Path:
        """Writes the ONNX file, and past 2 GB its weights to `<path>.data`. A path that ends in .hpp gets C++."""
        return with_client(lambda client: client.save(self, path, checks=checks))

    def infer(self, /, *inputs: Any, **named: Any) -> Result:
        """As `Client.infer`, on the CPU."""
        return with_client(lambda client: client.infer(self, *inputs, **named))


def convert(
    model: Any, example: Any = None, *, examples: Sequence[Any] = (), **options: Unpack[ConvertOptions]
) -> ConvertedModel:
    """Converts and verifies an nn.Module, a ScriptModule, an ExportedProgram or a file.

    An example is a tensor, a tuple of arguments, or a dict of them by name.
    """
    options["name"] = name = f"model-{secrets.token_hex(8)}"  # a model goes with its last name

    def work(client: Client) -> Model:
        with suppress(IndexError, NotFoundError):
            while True:
                owner, unused = _unused.popleft()
                if owner == os.getpid():  # a fork leaves its parent's models alone
                    client.delete(unused)
        return client.convert(model, example, examples=examples, **options)

    converted = ConvertedModel.from_json(with_client(work).description | {"names": []})
    weakref.finalize(converted, _unused.append, (os.getpid(), name))
    return converted
