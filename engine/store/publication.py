"""The fields of `/convert` that say how a model is published. Unlike its options, they are no part of its id."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from engine.options import Options, form_field, form_fields

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_MAX_STEM = 120
"""Leaves room in a name for a number."""


@dataclass(frozen=True)
class Publication:
    """It is applied last, so that a request that fails or is cancelled applies none of it."""

    name: str | None = form_field(
        "A name to call the model by. Under a name in use, it becomes the next version.",
        schema={"pattern": f"^({NAME_PATTERN.pattern})?$"},
    )
    batching: bool | None = form_field("With false, requests are never merged.", expected="true or false")
    unique_name: bool | None = form_field(
        "With true, a `name` that another model has gets a number, as in `net-2`, and no new version.",
        expected="true or false",
    )


def numbered(name: str, number: int) -> str:
    return f"{name[:_MAX_STEM]}-{number}"


def given_name(name: str, references: Iterable[str]) -> str | None:
    """Among a model's `name:version` references, the name that `unique_name` made of `name`."""
    pattern = rf"({re.escape(name)}|{re.escape(name[:_MAX_STEM])}-[0-9]+):[0-9]+"
    return next((match[1] for each in references if (match := re.fullmatch(pattern, each))), None)


TEXT_FIELDS = form_fields(Options) | form_fields(Publication)
"""Every field of `/convert` except its files."""
