"""`graphferry convert`."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.cli.batch import Result, convert_all, exit_code, report_all
from app.cli.connecting import connect
from app.cli.errors import Exit, usage
from app.cli.files.folders import gather
from app.cli.files.outputs import Outputs
from app.cli.files.sources import Source
from app.cli.files.uploads import weights_of
from app.cli.reports import report_model, report_written
from app.cli.strict import check_passed, is_unfinished
from app.cli.terminal import Progress, print_json, progress, say
from app.cli.triton.config import CONFIG_FILE
from app.cli.triton.publishing import Publisher
from app.cli.triton.writing import write_version

if TYPE_CHECKING:
    from app.cli.client import Client

_SUFFIXES = {"onnx": ".onnx", "cpp": ".hpp"}
_HEADERS = (".hpp", ".h", ".hh", ".hxx")
_MISLEADING = (".pt", ".pth", ".pt2", ".cpp", ".cc", ".c")


@dataclass(frozen=True)
class _Wanted:
    kind: str
    namespace: str | None
    gradient: dict[str, Any] | None
    is_named: bool
    is_strict: bool
    file: Path | None
    folder: Path | None
    """With neither this nor a file, the model is only stored."""

    @property
    def is_for_triton(self) -> bool:
        """Whether a Triton model's result is one too."""
        return self.kind == "onnx" and self.gradient is None

    def place(self, source: Source) -> Path | None:
        ending = ("" if self.gradient is None else "-gradient") + _SUFFIXES[self.kind]
        return self.file or (self.folder and self.folder / f"{source.stem}{ending}")


def run(arguments: Namespace) -> Exit:
    several = len(arguments.models) > 1 or os.path.isdir(arguments.models[0])  # noqa: PTH112 - a name may be too long
    wanted = _wanted(arguments, several=several)
    sources = gather(arguments.models, arguments, named=several and bool(arguments.url), output=wanted.folder)
    outputs = Outputs((path for source in sources for path in _files(source)), is_chosen=bool(arguments.output))
    if not several and (place := wanted.place(sources[0])):
        outputs.check(place)
        if place.suffix.lower() in _MISLEADING and not arguments.to:
            raise usage(f"{place} would hold ONNX. End its name in .onnx, or in .hpp for a C++ header, or add --to.")
    stored = bool(arguments.url) or any(source.is_stored for source in sources)
    with connect(arguments, sources) as client:
        convert = partial(_convert, client, wanted, outputs)
        if several:
            results = convert_all(sources, convert, _publisher(client, wanted, outputs))
        else:
            with progress(sources[0].label) as report:
                results = [convert(sources[0], report)]
    if several and arguments.json:
        print_json({"results": [result.to_json() for result in results]})
    elif several:
        report_all(results, stored=stored)
    else:
        _report(results[0], client.url if stored else None, as_json=arguments.json)
    return exit_code(results)


def _wanted(arguments: Namespace, *, several: bool) -> _Wanted:
    output = Path(arguments.output) if arguments.output else None
    if arguments.output == "-":
        raise usage("-o needs a file's name, since standard output carries the report.")
    is_header = output is not None and output.suffix.lower() in _HEADERS
    kind = arguments.to or ("cpp" if is_header else "onnx")
    if arguments.namespace and kind != "cpp":
        raise usage("--namespace is for a C++ header. Add -o net.hpp, or --to cpp.")
    narrowed = {key: names for key, names in (("inputs", arguments.wrt), ("outputs", arguments.of)) if names}
    gradient = narrowed if arguments.gradient or narrowed else None
    wanted = _Wanted(kind, arguments.namespace, gradient, bool(arguments.name), arguments.strict, None, None)
    if wanted.gradient is not None and arguments.precision:
        raise usage("A gradient model keeps its source's precision. Leave --precision out.")
    if output is None:
        if arguments.url and not arguments.to:
            return wanted
        return replace(wanted, folder=Path("converted" if several else ""))
    if output.is_dir() or arguments.output.endswith("/"):
        return replace(wanted, folder=output)
    if several and (is_header or output.suffix.lower() == ".onnx" or output.exists()):
        raise usage(f"For a folder or several models, -o names a folder, and {output} is a file's name.")
    return replace(wanted, folder=output) if several else replace(wanted, file=output)


def _publisher(client: Client, wanted: _Wanted, outputs: Outputs) -> Publisher:
    suffix = None if wanted.gradient is None else "" if wanted.is_named else "-gradient"
    return Publisher(client, outputs if wanted.folder else None, wanted.is_for_triton, suffix)


def _files(source: Source) -> list[Path]:
    files = [*source.examples, *filter(None, [source.path, source.version_of and source.version_of / CONFIG_FILE])]
    with suppress(OSError):  # converting it reports that
        files += weights_of(source.path).values() if source.path and not source.obstacle else ()
    return files


def _convert(client: Client, wanted: _Wanted, outputs: Outputs, source: Source, report: Progress) -> Result:
    version = source.version if wanted.is_for_triton else None
    if place := wanted.place(source):
        outputs.check(place)
        if version:
            outputs.check(place.parent.parent / CONFIG_FILE)
        if source.path and source.path.suffix != ".onnx":  # an ONNX file keeps its maker's name, so wait and compare
            outputs.check_replaceable(place)
    model = (_store_if_passed if wanted.is_strict else _store)(client, wanted, source, report)
    if place:
        report("writing")
        query = {"namespace": wanted.namespace} if wanted.namespace else {}
        with client.download(model["id"], wanted.kind, query) as (media_type, pieces):
            if wanted.is_strict:  # after an upgrade, the download may have waited for a new build
                check_passed(client.model(model["id"]))
            if version:
                write_version(outputs, place, version, model, pieces, is_zip=media_type == "application/zip")
                return Result(source, model, place)
            if media_type == "application/zip" and place.suffix == ".onnx":  # past 2 GB, with its weights
                place = place.with_suffix(".zip")
            with outputs.writing(place) as file:
                file.writelines(pieces)
    return Result(source, model, place)


def _store(client: Client, wanted: _Wanted, source: Source, report: Progress) -> dict[str, Any]:
    if wanted.gradient is None:
        return client.convert(source, report)
    forward = client.convert(source.nameless(), report)
    # In a folder, the file's own name stays free for the model itself.
    name = source.fields.get("name")
    name = f"{name}-gradient" if name and not wanted.is_named else name
    report("differentiating")
    return client.gradient(forward["id"], wanted.gradient | {"name": name})


def _store_if_passed(client: Client, wanted: _Wanted, source: Source, report: Progress) -> dict[str, Any]:
    """The name is added last, since clients that use it would get the model at once."""
    model = _store(client, wanted, source.nameless(), report)
    if is_unfinished(model):  # a repeated upload finishes the verification
        model = _store(client, wanted, source.nameless(), report)
    check_passed(model)
    return _store(client, wanted, source, report) if "name" in source.fields else model


def _report(result: Result, url: str | None, *, as_json: bool) -> None:
    model = result.model or {}
    if as_json:
        print_json(model | {"output": result.output and str(result.output)})
        return
    report_model(result.source.label, model)
    if url:
        say("Stored as ", (", ".join([*model["names"], model["id"]]), "bold"), f" at {url}")
    if result.output:
        report_written(result.output)
