"""The fields of `/convert` that say how a model is published. Unlike its options, they are no part of its id."""

from __future__ import annotations

import re
from dataclasses import dataclass

from engine.options import Options, form_field, form_fields

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


@dataclass(frozen=True)
class Publication:
    """It is applied last, so that a request that fails or is cancelled applies none of it."""

    name: str | None = form_field(
        "A name to call the model by.", schema={"pattern": f"^{NAME_PATTERN.pattern}$", "example": "mlp"}
    )
    batching: bool | None = form_field("With false, requests are never merged.", expected="true or false")


TEXT_FIELDS = form_fields(Options) | form_fields(Publication)
"""Every field of `/convert` except its files."""
