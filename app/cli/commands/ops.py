"""`graphferry ops`."""

from __future__ import annotations

from argparse import Namespace

from app.cli.connecting import connect
from app.cli.errors import Exit
from app.cli.terminal import count, print_json, progress, remark, table


def run(arguments: Namespace) -> Exit:
    with connect(arguments) as client, progress("operators"):
        operators = client.get("/ops")["ops"]
    text = arguments.text.lower().removeprefix("torch.").replace("aten.", "aten::")
    found = [entry for entry in operators if text in entry["op"].lower()]
    if arguments.json:
        print_json({"ops": found})
    else:
        table([entry["op"], (entry["by"], "dim")] for entry in found)
        remark(f"{len(found)} of " * bool(text) + count(len(operators), "operator"))
    return Exit.OK if found else Exit.MODEL
