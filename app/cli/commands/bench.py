"""`graphferry bench`."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.cli.bench.load import Round, run_round
from app.cli.bench.report import print_report, summary
from app.cli.bench.requests import Feed, encode, feeds_of, shapes_of
from app.cli.connecting import connect
from app.cli.errors import CommandError, Exit, usage
from app.cli.files.inputs import read_inputs
from app.cli.sources import ModelSource, source_of
from app.cli.terminal import Progress, print_json, progress
from engine.resources import usable_cores
from engine.store.publication import TEXT_FIELDS

if TYPE_CHECKING:
    from app.cli.client import Client

_MIN_CONNECTIONS, _CONNECTIONS_PER_CORE = 16, 4


@dataclass
class _Variant:
    """The model in one precision."""

    precision: str
    model: dict[str, Any] = field(default_factory=dict)
    refusal: CommandError | None = None
    rounds: dict[int, list[Round]] = field(default_factory=lambda: defaultdict(list))
    """By the number of connections."""

    def refuse(self, error: CommandError, *, is_first: bool) -> None:
        """The first variant is the baseline, so its failure is the command's, as is any failure of the server."""
        if is_first or error.exit_code not in (Exit.MODEL, Exit.USAGE):
            raise error
        self.refusal = error

    def to_json(self) -> dict[str, Any]:
        return {
            "precision": self.model.get("precision", self.precision),
            "runtime": self.model.get("runtime"),
            "precision_error": self.model.get("precision_error"),
            "loads": [] if self.refusal else [summary(*each) for each in self.rounds.items()],
            "error": self.refusal and self.refusal.problem,
        }


def run(arguments: Namespace) -> Exit:
    if arguments.name or (arguments.batching and arguments.url):
        flag = "--name" if arguments.name else "--batching with --url"
        raise usage(f"bench changes nothing in a server's store, so it does not take {flag}.")
    source, examples = source_of(arguments.model), arguments.example or []
    files = [read_inputs(arguments.inputs)[0]] if arguments.inputs else [path.read_bytes() for path in examples]
    source = source.with_flags(Namespace(**vars(arguments) | {"precision": None, "example": None}), named=False)
    variants = list(map(_Variant, _precisions(arguments.precision or "")))
    with (
        connect(arguments, [source]) as client,
        client.temporary_name() as name,
        tempfile.TemporaryDirectory() as scratch,
        progress(source.label) as report,
    ):
        if arguments.inputs and not examples:  # as for `infer`, they serve as the example
            examples = [Path(scratch, "example")]
            examples[0].write_bytes(files[0])
        source = replace(source, examples=tuple(examples)).named(name)
        _convert(client, source, variants, Path(scratch, "model"), report)
        feeds = feeds_of(variants[0].model, files)
        _measure(client, variants, feeds, arguments, report)
    inputs, results = [shapes_of(feed) for feed in feeds], [variant.to_json() for variant in variants]
    found = {"model": source.label, "inputs": inputs, "synthetic": not files, "results": results}
    (print_json if arguments.json else print_report)(found)
    return Exit.OK


def _precisions(flag: str) -> list[str]:
    """Without the flag, one empty name, which stands for the model's own precision."""
    known = TEXT_FIELDS["precision"]["choices"]
    names = known if flag == "all" else flag.replace(",", " ").split()
    if unknown := [name for name in names if name not in known]:
        raise usage(f"--precision takes 'all' alone, or some of {', '.join(known)}, not {unknown[0]!r}.")
    return list(dict.fromkeys(names)) or [""]


def _convert(client: Client, source: ModelSource, variants: Sequence[_Variant], copy: Path, report: Progress) -> None:
    stored = client.model(source.label) if source.is_stored else None
    for variant in variants:
        try:
            if stored and variant.precision in ("", stored["precision"]):
                variant.model = stored
                continue
            if stored and not source.path:
                _download(client, stored, copy)
                source = replace(source, path=copy)
            fields = source.fields | ({"precision": variant.precision} if variant.precision else {})
            variant.model = client.convert(replace(source, fields=fields), _prefixed(report, variant))
        except CommandError as error:
            variant.refuse(error, is_first=variant is variants[0])


def _download(client: Client, stored: dict[str, Any], path: Path) -> None:
    """A stored model gets other precisions from its ONNX graph, since the server does not give its source back."""
    if stored["precision"] != "float32":
        raise usage(f"The model is stored in {stored['precision']}. For other precisions, give its original file.")
    with client.download(stored["id"], "onnx", {}) as (_, chunks), path.open("wb") as file:
        file.writelines(chunks)


def _prefixed(report: Progress, variant: _Variant) -> Progress:
    return lambda doing: report(f"{variant.precision} {doing}".strip())


def _measure(
    client: Client, variants: Sequence[_Variant], feeds: Sequence[Feed], arguments: Namespace, report: Progress
) -> None:
    """The variants take turns, so that a change in the machine's speed affects all alike. Round 0 warms them up."""
    loads = arguments.connections or [1, max(_MIN_CONNECTIONS, _CONNECTIONS_PER_CORE * usable_cores())]
    for number in range(arguments.rounds + 1):
        for connections in dict.fromkeys(loads):
            for variant in (each for each in variants if not each.refusal):
                _prefixed(report, variant)(f"round {number} of {arguments.rounds}" if number else "warming up")
                requests = [encode(variant.model, feed) for feed in feeds]
                result = run_round(client.url, client.key, requests, connections, arguments.seconds)
                if result.failure and not result.latencies:
                    variant.refuse(_with_remedy(result.failure, arguments), is_first=variant is variants[0])
                elif number:
                    variant.rounds[connections].append(result)


def _with_remedy(failure: CommandError, arguments: Namespace) -> CommandError:
    if arguments.inputs or arguments.example or failure.code not in ("invalid_input", "model_failed"):
        return failure
    detail = f"{failure.detail} The inputs were synthetic: pass real ones with --example."
    return CommandError(failure.exit_code, failure.code, detail)
