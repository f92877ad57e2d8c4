"""`graphferry models`."""

from __future__ import annotations

import re
from argparse import Namespace
from typing import Any

from app.cli.connecting import connect
from app.cli.errors import Exit, usage
from app.cli.reports import show_axes
from app.cli.terminal import Styled, echo, print_json, table


def run(arguments: Namespace) -> Exit:
    if arguments.pin is not None or arguments.unpin is not None:
        return _pin(arguments)
    with connect(arguments, needs_store=True) as client:
        if arguments.delete is not None:
            client.delete(arguments.delete)
        reply = client.get("/models") if arguments.delete is None else {"deleted": arguments.delete}
    if arguments.json:
        print_json(reply)
    elif "deleted" in reply:
        echo(f"Deleted {arguments.delete}")
    elif models := sorted(reply["models"], key=lambda model: (not model["names"], model["names"])):
        table(map(_row, models), ("NAMES", "ID", "RUNTIME", "INPUTS", "OUTPUTS"))
    else:
        echo(f"No models yet. Add one with: graphferry convert net.pt --name net --url {client.url}", stderr=True)
    return Exit.OK


def _pin(arguments: Namespace) -> Exit:
    name, version = arguments.unpin, None
    if arguments.pin is not None:
        if not (found := re.fullmatch("(.+):([0-9]{1,19})", arguments.pin)):
            raise usage(f"--pin takes a name and a version, as in net:2, not {arguments.pin!r}.")
        name, version = found[1], int(found[2])
    with connect(arguments, needs_store=True) as client:
        model = client.pin(name, version)
    if arguments.json:
        print_json(model)
    else:
        echo(f"{name} now means {'its newest version' if version is None else arguments.pin} ({model['id']})")
    return Exit.OK


def _row(model: dict[str, Any]) -> list[Styled]:
    sides = (", ".join(f"{p['name']} {show_axes(p['shape'])}" for p in model[side]) for side in ("inputs", "outputs"))
    runtime: Styled = ("withdrawn", "red") if model["verification"]["status"] == "withdrawn" else model["runtime"]
    pinned = {f"{name}:{version}" for name, version in model.get("default_versions", {}).items()}
    names = [f"{name} (pinned)" if name in pinned else name for name in model["names"]]
    return [(", ".join(names) or "-", "cyan"), model["id"], runtime, *sides]
