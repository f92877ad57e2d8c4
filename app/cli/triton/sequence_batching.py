"""Reads a config's `sequence_batching`: the state and control inputs that the server supplies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf import text_format

from app.cli.triton.pbtxt import TextMessage
from engine.errors import excerpt
from engine.tensors.triton_config import FREE, SuppliedInput

_ACCEPTED = ("state", "control_input", "direct", "oldest", "max_sequence_idle_microseconds")
_STATE_ACCEPTED = (
    "input_name", "output_name", "data_type", "dims", "initial_state", "use_same_buffer_for_input_output",
    "use_growable_memory",
)  # fmt: skip
_CONTROLS = {f"CONTROL_SEQUENCE_{kind.upper()}": kind for kind in ("start", "ready", "end", "corrid")}
_FALSE_TRUE = {"int32_false_true": "TYPE_INT32", "fp32_false_true": "TYPE_FP32", "bool_false_true": "TYPE_BOOL"}


class HiddenInput(NamedTuple):
    """An input that clients do not see. The port of `supplied` is its name in the config."""

    supplied: SuppliedInput
    data_type: str
    dims: tuple[int, ...] = (1,)
    output: str = ""
    """For state, the output that has its next value."""


def unsupported_settings(batching: TextMessage) -> list[str]:
    found = [name for name in batching.fields if name not in (*_ACCEPTED, "iterative_sequence")]
    found += ["iterative_sequence"] * batching.flag("iterative_sequence")
    for state in batching.messages("state"):
        found += [f"state.{name}" for name in state.fields if name not in _STATE_ACCEPTED]
        found += ["state.initial_state.data_file"] * ("data_file" in state.message("initial_state"))
    return [f"sequence_batching.{name}" for name in found]


def hidden_inputs(batching: TextMessage) -> Iterator[HiddenInput]:
    """Raises ValueError."""
    for entry in batching.messages("control_input"):
        name, control = entry.text("name"), entry.message("control")
        if not (kind := _CONTROLS.get(control.text("kind") or "CONTROL_SEQUENCE_START")):
            raise ValueError(f"the control kind {excerpt(control.text('kind'))} is unknown")
        if kind == "corrid":
            yield HiddenInput(SuppliedInput(name, kind), control.text("data_type"))
            continue
        given = [field for field in _FALSE_TRUE if field in control]
        if len(given) != 1 or len(words := control.fields[given[0]]) != 2 or not all(isinstance(w, str) for w in words):
            raise ValueError(f"the control_input {excerpt(name)} needs one pair of values, for false and for true")
        parse = text_format.ParseBool if given[0] == "bool_false_true" else text_format.ParseFloat
        yield HiddenInput(SuppliedInput(name, kind, values=tuple(map(float, map(parse, words)))), _FALSE_TRUE[given[0]])
    for state in batching.messages("state"):
        name, output, dims = state.text("input_name"), state.text("output_name"), state.numbers("dims")
        if not name or not output:
            raise ValueError("a state has no input_name or no output_name")
        # Without an initial_state, Triton gives a free axis the size 1.
        initial = state.message("initial_state").numbers("dims") or tuple(1 if n == FREE else n for n in dims)
        yield HiddenInput(SuppliedInput(name, "state", initial), state.text("data_type"), dims, output)
