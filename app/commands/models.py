"""`graphferry models`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from app.commands.connecting import connect
from app.commands.failures import Exit
from app.commands.reports import show_axes
from app.commands.terminal import Piece, print_json, say, table


def run(arguments: Namespace) -> Exit:
    with connect(arguments, needs_store=True) as client:
        if arguments.delete is not None:
            client.delete(arguments.delete)
        reply = client.get("/models") if arguments.delete is None else {"deleted": arguments.delete}
    if arguments.json:
        print_json(reply)
    elif "deleted" in reply:
        say(f"Deleted {arguments.delete}")
    elif models := sorted(reply["models"], key=lambda model: (not model["names"], model["names"])):
        table(map(_row, models), ("NAMES", "ID", "RUNTIME", "INPUTS", "OUTPUTS"))
    else:
        say(f"No models yet. Add one with: graphferry convert net.pt --name net --url {client.url}", aside=True)
    return Exit.OK


def _row(model: dict[str, Any]) -> list[Piece]:
    sides = (", ".join(f"{p['name']} {show_axes(p['shape'])}" for p in model[side]) for side in ("inputs", "outputs"))
    runtime: Piece = ("withdrawn", "red") if model["verification"]["status"] == "withdrawn" else model["runtime"]
    return [(", ".join(model["names"]) or "-", "cyan"), model["id"], runtime, *sides]
