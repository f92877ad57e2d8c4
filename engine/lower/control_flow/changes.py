"""The places that a body changes, which travel through its node like further results."""

from __future__ import annotations

from typing import Any

from engine.importer.interpreter.interpreter import UnsupportedError
from engine.lower.control_flow.lattice import Edge, Form, contents_form, form_of
from engine.lower.tracing.aliasing import Binding, binding_of
from engine.lower.tracing.side_effects import Attribute, Container, Place
from engine.lower.tracing.tracer import current


def held_in(place: Place) -> Any:
    return place.tensor if isinstance(place, Binding) else place.held if isinstance(place, Container) else place.save()


def place_form(place: Place, edge: Edge) -> Form:
    return (form_of if isinstance(place, Attribute) else contents_form)(held_in(place), edge)


def put(place: Place, value: Any) -> None:
    current().memory.replace(place)
    if isinstance(place, Binding):
        place.content = binding_of(value).content
    elif isinstance(place, Container) and type(value) is not type(place.held):
        raise UnsupportedError("the order of a dict's keys depends on a branch or loop")
    else:
        place.restore(value)
