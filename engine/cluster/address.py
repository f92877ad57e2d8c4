"""The address of a cluster, as people type it."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError

AUTO = "auto"
"""The cluster that this machine's Ray node belongs to."""
_DEFAULT_PORT = 6379
_ADDRESS = re.compile(r"([A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


def parse_address(text: str) -> str:
    """`auto` or `HOST:PORT`."""
    address = text.strip().rstrip("/")
    if address.lower() == AUTO:
        return AUTO
    match = _ADDRESS.fullmatch(address)
    # To Ray, `local` means starting a cluster, with all of its defaults.
    if not match or address.lower() == "local" or not 0 < (port := int(match[2] or _DEFAULT_PORT)) < 2**16:
        raise ArgumentTypeError(
            f"expected auto, or HOST:PORT as `ray start --address` takes it (not Ray Client's ray:// or the "
            f"dashboard's http:// address), got {text!r}"
        )
    return f"{match[1]}:{port}"
