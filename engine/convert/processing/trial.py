"""The model that a trial runs, and the errors for a field that cannot be used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.backends.base import ModelSession
from engine.errors import Code, GraphferryError
from engine.tensors.json_in import parse_json
from engine.tensors.ports import TensorSpec, check_shapes

Values = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    session: ModelSession

    def run(self, feed: Mapping[str, Any]) -> Values:
        check_shapes(self.inputs, feed)
        return self.session.run(feed, None)

    @property
    def takes(self) -> str:
        return ", ".join(map(str, self.inputs)) or "no inputs"


def refused(field: str, fault: str) -> GraphferryError:
    """`fault` completes a sentence that starts with the field's name. The error's `field` tells clients which it is."""
    return GraphferryError(Code.BAD_REQUEST, f"{field!r} {fault}", field=field)


def misfit(field: str, fault: str) -> GraphferryError:
    """For a field that is sound, but does not suit this model."""
    return GraphferryError(Code.BAD_REQUEST, f"{field!r} {fault}", field=field, misfit=True)


def json_object(field: str, content: bytes, expected: str) -> dict[str, Any]:
    try:
        fields = parse_json(content, "It")
    except GraphferryError as error:
        raise refused(field, f"must be {expected}. {error.detail}") from None
    if not isinstance(fields, dict):
        raise refused(field, f"must be {expected}, which is a JSON object.")
    return fields
