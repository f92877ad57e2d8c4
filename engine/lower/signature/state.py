"""What one call leaves in the model's attributes for the next, as an optional input and an output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from engine.importer.interface.outputs import join_label
from engine.importer.interface.pytree import Slot
from engine.importer.interpreter.interpreter import Instance
from engine.lower.control_flow.lattice import (
    Dense,
    Edge,
    Form,
    Group,
    Number,
    OneOf,
    Repeated,
    Same,
    beyond,
    form_of,
    walk,
)
from engine.lower.control_flow.packing import pack, unpack
from engine.lower.control_flow.values import Unknown
from engine.lower.signature.inputs import Entries
from engine.lower.signature.outputs import flatten
from engine.lower.tracing.aliasing import binding_of
from engine.lower.tracing.tracer import current


class _UnportableError(Exception):
    pass


def lasting_form(value: Any) -> Form:
    """The form of a value, in terms that hold in another trace too."""
    return beyond(form_of(value, Edge.here()), None)


def changed_attributes(saved: Mapping[str, tuple[Instance, str, Any]]) -> dict[str, Any]:
    """What the call has left in those attributes that it changed, or whose tensors or containers it wrote to."""
    memory = current().memory
    touched = memory.frame.spoilt.union(memory.frame.written)

    def is_touched(value: Any) -> bool:
        if isinstance(value, Tensor):
            return binding_of(value) in touched
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return (isinstance(value, list | dict) and memory.container(value) in touched) or any(map(is_touched, items))

    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)

    finals = {path: (owner.attributes[name], first) for path, (owner, name, first) in saved.items()}
    return {path: last for path, (last, first) in finals.items() if not is_same(last, first) or is_touched(first)}


def _lay_out(form: Form, name: str, forms: dict[str, Form]) -> Slot:
    match form:
        case Number():
            forms[name] = replace(form, natural=False)
            return Slot(form.kind.__name__, name)
        case Dense(dtype=dtype) | Repeated(item=Dense(dtype=dtype)) if not dtype.is_complex:
            forms[name] = form
            return Slot("tensor" if isinstance(form, Dense) else "sequence", name)
        case Repeated(item=Number()):
            forms[name] = form
            return Slot("scalars", name)
        case Same(value=None):
            return Slot("none", name)
        case Group(kind=kind) if not isinstance(kind, str):
            labels = form.keys or (kind if isinstance(kind, tuple) else ()) or range(len(form.items))
            parts = (_lay_out(item, join_label(name, key), forms) for key, item in zip(labels, form.items, strict=True))
            return Slot("tuple" if isinstance(kind, tuple) else kind.__name__, name, tuple(parts), form.keys)
        case OneOf(options=options):
            rest = tuple(option for option in options if not (isinstance(option, Same) and option.value is None))
            if len(rest) < len(options):
                return Slot("optional", name, (_lay_out(OneOf(rest) if len(rest) > 1 else rest[0], name, forms),))
            if all(isinstance(option, Dense) and option.dtype == getattr(rest[0], "dtype", None) for option in rest):
                forms[name] = form
                return Slot("tensor", name)
    raise _UnportableError


class State:
    """One attribute. Without a `slot`, no input can carry it, and it may then not reach a result."""

    def __init__(self, path: str, name: str, form: Form, initial: Any) -> None:
        self.path, self._form, self._initial = path, form, initial
        self._forms: dict[str, Form] = {}
        self.slot: Slot | None = None
        try:
            slot = _lay_out(form, name, self._forms)
        except _UnportableError:
            return
        # An input that is left out means the saved value, so None can travel only if that is the saved value.
        if self._forms and (initial is None or slot.kind != "optional"):
            self.slot = slot if slot.kind == "optional" else Slot("optional", name, (slot,))

    @property
    def names(self) -> list[str]:
        return list(self._forms) if self.slot else []

    def enter(self, entries: Entries) -> Any:
        """What the attribute holds as the call starts."""
        if self.slot is None:
            return Unknown(f"it depends on {self.path!r}, which the model keeps between calls, and no input can carry")
        for name, form in self._forms.items():
            entries.declare_optional(name, form)
        return entries.read(self.slot, self._initial)

    def leave(self, value: Any) -> Iterator[Any]:
        """What each of its outputs is to give."""
        if self.slot:
            if any(isinstance(form, Repeated | OneOf) for form in walk(self._form)):
                value = unpack(self._form, pack(self._form, value))
            yield from map(dict(flatten(value, self.slot.name).values()).__getitem__, self._forms)
