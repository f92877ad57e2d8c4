"""Reads the fields that make a request part of a sequence, and supplies the inputs that its client leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from app.errors import bad_request
from engine.errors import Code, GraphferryError, excerpt
from engine.scheduler.types import sequence_lost
from engine.store.reader import StoredModel
from engine.tensors.ports import Datum, invalid_input

TRITON_FIELDS = ("sequence_id", "sequence_start", "sequence_end")
UNDECODED_STEP = "undecoded_step"
"""The field of a decoding error that has the model's reference and the id of the request's sequence."""
MAX_ID_LENGTH = 256
_FIELDS = ("id", "start", "end")


@dataclass(slots=True)
class SequenceStep:
    """A request's place in a sequence."""

    model: str
    """As the client named it. Each reference has sequences of its own."""
    id: int | str
    start: bool
    end: bool
    version: int = 1
    """The version that the request was decoded for."""


def read_step(model: str, fields: Any) -> SequenceStep:
    """From the `sequence` of `POST /infer`."""
    if not isinstance(fields, dict) or "id" not in fields or fields.keys() - _FIELDS:
        raise bad_request(
            """'sequence' must be an object with 'id' and optionally 'start' and 'end', as in {"id": "call-17", """
            """"start": true}."""
        )
    return _step(model, fields, _FIELDS)


def read_triton_step(model: str, parameters: Mapping[str, Any]) -> SequenceStep | None:
    """As in Triton, an id of 0 or of empty text means no sequence."""
    if parameters.get("sequence_id") not in (None, 0, ""):
        return _step(model, parameters, TRITON_FIELDS)
    if parameters.get("sequence_start") or parameters.get("sequence_end"):
        raise bad_request("sequence_start and sequence_end need a sequence_id that is not 0 or empty.")
    return None


def _step(model: str, fields: Mapping[str, Any], names: tuple[str, str, str]) -> SequenceStep:
    sequence_id, start, end = map(fields.get, names)
    is_text = isinstance(sequence_id, str) and 0 < len(sequence_id) <= MAX_ID_LENGTH and _is_unicode(sequence_id)
    if not (is_text or (type(sequence_id) is int and 0 <= sequence_id < 2**64)):
        raise bad_request(
            f"A sequence's id must be a whole number from 0 to 2^64 - 1, or text of 1 to {MAX_ID_LENGTH} characters, "
            f"not {excerpt(sequence_id)}."
        )
    for name, flag in zip(names[1:], (start, end), strict=True):
        if flag is not None and not isinstance(flag, bool):
            raise bad_request(f"A sequence's {name!r} must be true or false, not {excerpt(flag)}.")
    return SequenceStep(model, fields[names[0]], bool(start), bool(end))


def _is_unicode(text: str) -> bool:
    """JSON's escapes can spell a lone surrogate."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def decoding_error(error: GraphferryError, step: SequenceStep | None, pinned_version: int | None) -> GraphferryError:
    """The error for a request that did not decode. It may be right for the version that its sequence began with."""
    if step and not step.start:
        if error.code == Code.MODEL_NOT_FOUND:
            return sequence_lost(f"the model {excerpt(step.model)} that it began with is deleted, or never existed")
        has_version = pinned_version is not None or ":" in step.model
        if not has_version and error.code in (Code.INVALID_INPUT, Code.BAD_REQUEST):
            error.extra[UNDECODED_STEP] = step.model, step.id
    return error


def check_has_state(model: StoredModel) -> None:
    if resets := [warning["detail"] for warning in model.warnings if warning["code"] == "state_reset"]:
        raise bad_request(f"A sequence would lose part of this model's state. {resets[0]} Keep that in tensors.")
    if not model.state and not (model.triton and model.triton.takes_sequences):
        raise bad_request(
            "The model keeps no state, so it takes no sequences. If it passes its state as inputs and outputs, "
            "convert it with 'state'."
        )


def completed_inputs(model: StoredModel, step: SequenceStep, inputs: dict[str, Datum]) -> dict[str, Datum]:
    """Adds what a Triton config has the server supply."""
    if not step.start and not model.state.keys().isdisjoint(inputs):
        name = min(model.state.keys() & inputs)
        raise invalid_input(f"Input {name!r} is the sequence's state, which only its first request may give.")
    if not model.triton or not model.triton.supplied:
        return inputs
    return model.triton.supplied_inputs(model.inputs, step.id, start=step.start, end=step.end) | inputs
