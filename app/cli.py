"""The `graphferry` command."""

from __future__ import annotations

import sys
from argparse import ArgumentParser
from importlib.metadata import version

from app.settings import Settings, add_flags


def main() -> None:
    parser = ArgumentParser(prog="graphferry", description="Converts TorchScript and ONNX models, and serves them.")
    parser.add_argument("--version", action="version", version=f"graphferry {version('graphferry')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    add_flags(commands.add_parser("serve", help="start the service"))
    settings = Settings(**vars(parser.parse_args()))

    from app.server import serve  # noqa: PLC0415 - so that --help is quick

    sys.exit(serve(settings))
