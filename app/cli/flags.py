"""The arguments of each command. docs/command-line.md is the manual."""

from __future__ import annotations

import math
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from app.cli.errors import usage
from app.settings import Settings, add_flags
from engine.options import PROCESSING_FIELDS
from engine.store.publication import TEXT_FIELDS

_SHOWN_SETTINGS = ("device", "convert_timeout", "run_timeout")
_LIMITS = [entry.name for entry in fields(Settings) if re.fullmatch("confine|max_.*|.*_memory_mb", entry.name)]
EMBEDDED_SETTINGS = (*_SHOWN_SETTINGS, *_LIMITS)
"""The settings that a command passes to its embedded server, so that any limit that an error names can be raised."""
_OVERVIEW = """\
examples:
  graphferry convert net.pt -o net.onnx
  graphferry infer net.pt '[[1, 2, 3, 4]]'
  graphferry serve net.pt

convert, infer, inspect and bench need no server. Each command has its own --help.

exit codes:
  0  done
  1  a model did not convert, run or pass --strict, or doctor found a fault
  2  a flag, a file or a model's name is wrong
  3  the server cannot be reached, is overloaded, or failed
  4  the API key is missing or refused"""
_MODEL = "a TorchScript, .pt2, ONNX, zip or .mar file, or a server's model by id, name or name:version"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raises instead of exiting, so that --json applies and control characters in the message are escaped."""
        self.print_usage(sys.stderr)
        raise usage(f"{message}. See `{self.prog} --help`.")


def parse(words: Sequence[str]) -> Namespace:
    parser = _Parser(
        prog="graphferry",
        description="Converts TorchScript, .pt2 and ONNX models, verifies them, and serves them.",
        epilog=_OVERVIEW,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"graphferry {version('graphferry')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, define, summary in (
        ("convert", _convert, "convert a model, a folder or a Triton repository to ONNX or C++"),
        ("infer", _infer, "run a model"),
        ("inspect", _inspect, "show a model's inputs, outputs, operators and verification"),
        ("bench", _bench, "measure a model's throughput and latency, and compare precisions"),
        ("serve", _serve, "start the service and its web page"),
        ("models", _models, "list, pin or delete a server's models"),
        ("backup", _backup, "copy a data folder, even while a server uses it"),
        ("ops", _ops, "list the PyTorch operators that convert"),
        ("doctor", _doctor, "check this machine: PyTorch, ONNX Runtime, GPUs and the sandbox"),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=RawDescriptionHelpFormatter,
        )
        command.set_defaults(command=name)
        define(command)
    # parse_intermixed_args does not support subcommands, so call the command's own parser. Flags may then come first.
    index = next((index for index, word in enumerate(words) if word in commands.choices), None)
    if index == 0 or (index and words[0].startswith("-")):
        chosen = commands.choices[words[index]]
        arguments: Namespace = chosen.parse_intermixed_args([*words[:index], *words[index + 1 :]])
        return arguments
    if not words:
        parser.exit(2, parser.format_help())
    return parser.parse_args(words)


def _convert(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL... [-o PATH] [options]"
    parser.epilog = _examples(
        "convert net.pt -o net.onnx",
        "convert scripted.pt --example inputs.npz",
        "convert net.pt -o net.hpp --namespace physics",
        "convert net.pt --gradient -o forces.onnx",
        "convert model_repository/ -o converted/",
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{_MODEL}; or a folder or a Triton repository")
    parser.add_argument(
        "-o", "--output", metavar="PATH",
        help="the file to write, or the folder for several (default: named after MODEL, here; with --url, none)",
    )  # fmt: skip
    parser.add_argument("--to", choices=("onnx", "cpp"), help="what to write (default: cpp for .hpp and .h, else onnx)")
    parser.add_argument("--namespace", help="of the C++ header (default: graphferry)")
    parser.add_argument(
        "--no-checks", action="store_true", help="leave the checks on inputs out of the ONNX file, for other runtimes"
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail, and write and name nothing, unless the verification has passed"
    )
    group = parser.add_argument_group("gradients")
    group.add_argument("--gradient", action="store_true", help="make the model's gradient model instead")
    group.add_argument("--wrt", action="append", metavar="INPUT", help="only for this input; repeatable")
    group.add_argument("--of", action="append", metavar="OUTPUT", help="only of this output; repeatable")
    _conversion(parser, "onnxruntime")
    _client(parser)


def _backup(parser: ArgumentParser) -> None:
    parser.epilog = _examples("backup backups/monday", "serve --data-dir backups/monday")
    parser.add_argument("folder", metavar="FOLDER", help="a new folder, which becomes a data folder of its own")
    default = os.environ.get("GRAPHFERRY_DATA_DIR") or Settings().data_dir
    parser.add_argument("--data-dir", default=default, metavar="PATH", help="the one to copy (default: as for serve)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _infer(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL INPUT... [-o FILE] [options]"
    parser.epilog = _examples(
        "infer net.pt '[[1, 2, 3, 4]]'",
        "infer net.pt inputs.npz -o outputs.npz",
        "infer resnet.onnx cat.jpg --preprocessor imagenet --labels classes.txt",
        "infer sentiment/model.onnx --text 'A fine film.'",
        "infer net:2 ids=ids.npy scale=0.5 --url http://localhost:8000",
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT",
        help="JSON text, a .json, .npy, .npz or .csv file, - for standard input, NAME=VALUE for each, or images",
    )  # fmt: skip
    parser.add_argument(
        "-i", "--inputs", action="append", default=[], dest="flagged_inputs", metavar="INPUT",
        help="the same, as a flag; repeatable",
    )  # fmt: skip
    parser.add_argument("--text", action="append", help="in place of INPUT, for a model with a tokenizer; repeatable")
    parser.add_argument("--truncate", action="store_true", help="cut a text that is too long for the model")
    parser.add_argument("--top-k", metavar="N", help="how many labels to show (default: 5)")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the results to a .npz, .npy or .json file")
    parser.add_argument("--only", action="append", metavar="OUTPUT", help="compute only this output; repeatable")
    _conversion(parser, "auto")
    _client(parser)


def _inspect(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [--nodes] [options]"
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("--nodes", action="store_true", help="list every node, with the PyTorch operator it came from")
    _conversion(parser, "auto")
    _client(parser)


def _bench(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [INPUT...] [--precision all] [options]"
    parser.epilog = _examples(
        "bench net.pt",
        "bench net.pt -e real.npz --precision all",
        "bench net:2 inputs.npz --precision float32,int8 --connections 64",
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="as for infer (default: the examples in turn, or synthetic ones)"
    )
    parser.add_argument(
        "-c", "--connections", action="append", type=_positive(int), metavar="N",
        help="requests in flight; repeatable (default: 1, and 16 or 4 for each core)",
    )  # fmt: skip
    parser.add_argument("--rounds", type=_positive(int), default=3, metavar="N", help="for each row (default: 3)")
    parser.add_argument("--seconds", type=_positive(float), default=1, metavar="S", help="of each round (default: 1)")
    _conversion(parser, "auto")
    _client(parser)


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ArgumentTypeError(f"must be a positive number, not {text}")
        return value

    return number


def _serve(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL...] [options]"
    parser.add_argument(
        "models", nargs="*", metavar="MODEL",
        help="files, folders or Triton repositories to convert and load first, each named after its file",
    )  # fmt: skip
    add_flags(parser)
    _conversion(parser, "auto")


def _models(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--delete", metavar="MODEL", help="delete name:version, every version of a name, or an id")
    either.add_argument("--pin", metavar="NAME:VERSION", help="make the bare name mean this version")
    either.add_argument("--unpin", metavar="NAME", help="make the bare name mean its newest version again")
    _client(parser, embedded=False)


def _ops(parser: ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", default="", metavar="TEXT", help="only those whose name holds this")
    _client(parser)


def _doctor(parser: ArgumentParser) -> None:
    add_flags(parser, ("device",))
    _json(parser)


def _conversion(parser: ArgumentParser, runtime: str) -> None:
    parser.set_defaults(default_runtime=runtime)
    group = parser.add_argument_group("conversion")
    group.add_argument(
        "-e", "--example", action="append", type=Path, metavar="FILE",
        help="real arguments as .npz, .npy, CSV or JSON, which a scripted model needs; repeatable",
    )  # fmt: skip
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--shape", action="append", metavar="AXES[:DTYPE]",
        help="each input in turn, such as batch,3,224,224 or batch,tokens:int64; a word is a free axis",
    )  # fmt: skip
    either.add_argument("--signature", metavar="JSON", help="the inputs in full, as JSON text or a file of it")
    for name, description in PROCESSING_FIELDS.items():
        group.add_argument(f"--{name}", metavar="FILE", help=description.replace("`", ""))
    group.add_argument(
        "--no-processing", action="store_true", help="do not take those three, or pooling, from the model's folder"
    )
    for name in (name for name in TEXT_FIELDS if name != "signature"):  # the server validates the values
        field = TEXT_FIELDS[name]
        text = field["description"].replace("`", "")
        group.add_argument(f"--{name.replace('_', '-')}", metavar="|".join(field["choices"]) or None, help=text)


def _client(parser: ArgumentParser, *, embedded: bool = True) -> None:
    _json(parser)
    group = parser.add_argument_group("using a server")
    for flag, meaning in (("url", "such as http://localhost:8000"), ("api-key", "its key")):
        variable = f"GRAPHFERRY_{flag.upper().replace('-', '_')}"
        group.add_argument(f"--{flag}", default=os.environ.get(variable), help=f"{meaning} ({variable})")
    if embedded:
        group = parser.add_argument_group("with no server", "serve's limits work here too, such as --max-nodes.")
        add_flags(group, _SHOWN_SETTINGS)
        add_flags(group, _LIMITS, hidden=True)


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result, or the error, as JSON")


def _examples(*commands: str) -> str:
    return "examples:" + "".join(f"\n  graphferry {command}" for command in commands)
