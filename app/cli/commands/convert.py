"""`graphferry convert`."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.cli.batch.folders import find_sources
from app.cli.batch.runner import Result, convert_all, exit_code, report_all, without_name
from app.cli.batch.triton_publisher import Publisher
from app.cli.connecting import connect
from app.cli.errors import CommandError, Exit, usage
from app.cli.files.outputs import Outputs
from app.cli.reports import report_model, report_written
from app.cli.sources import ModelSource
from app.cli.terminal import Progress, echo, print_json, progress
from app.cli.triton.config import CONFIG_FILE
from app.cli.triton.writing import write_version
from graphferry._uploads import weights_of

if TYPE_CHECKING:
    from app.cli.client import Client

_SUFFIXES = {"onnx": ".onnx", "cpp": ".hpp"}
_HEADERS = (".hpp", ".h", ".hh", ".hxx")
_MISLEADING = (".pt", ".pth", ".pt2", ".cpp", ".cc", ".c")


@dataclass(frozen=True)
class _Plan:
    """What the flags ask to be done with each model."""

    kind: str
    query: dict[str, str]
    """The options of the download."""
    gradient: dict[str, Any] | None
    is_named: bool
    is_strict: bool
    file: Path | None
    folder: Path | None
    """With neither this nor a file, the model is only stored."""

    @property
    def is_for_triton(self) -> bool:
        """Whether a Triton model is written out as a Triton model again."""
        return self.kind == "onnx" and self.gradient is None

    def output_path(self, source: ModelSource) -> Path | None:
        ending = ("" if self.gradient is None else "-gradient") + _SUFFIXES[self.kind]
        return self.file or (self.folder and self.folder / f"{source.stem}{ending}")


def run(arguments: Namespace) -> Exit:
    several = len(arguments.models) > 1 or os.path.isdir(arguments.models[0])  # noqa: PTH112 - a name may be too long
    plan = _plan(arguments, several=several)
    sources = find_sources(arguments.models, arguments, named=several and bool(arguments.url), output=plan.folder)
    outputs = Outputs((path for source in sources for path in _files(source)), is_chosen=bool(arguments.output))
    if not several and (target := plan.output_path(sources[0])):
        outputs.check(target)
        if target.suffix.lower() in _MISLEADING and not arguments.to:
            raise usage(f"{target} would hold ONNX. End its name in .onnx, or in .hpp for a C++ header, or add --to.")
    stored = bool(arguments.url) or any(source.is_stored for source in sources)
    with connect(arguments, sources) as client:
        convert = partial(_convert, client, plan, outputs)
        if several:
            results = convert_all(sources, convert, _publisher(client, plan, outputs))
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


def _plan(arguments: Namespace, *, several: bool) -> _Plan:
    output = Path(arguments.output) if arguments.output else None
    if arguments.output == "-":
        raise usage("-o needs a file's name, since standard output carries the report.")
    is_header = output is not None and output.suffix.lower() in _HEADERS
    kind = arguments.to or ("cpp" if is_header else "onnx")
    if arguments.namespace and kind != "cpp":
        raise usage("--namespace is for a C++ header. Add -o net.hpp, or --to cpp.")
    if arguments.no_checks and kind != "onnx":
        raise usage("--no-checks is for an ONNX file. A C++ header always has its checks.")
    query = {"namespace": arguments.namespace} if arguments.namespace else {}
    query |= {"checks": "false"} if arguments.no_checks else {}
    narrowed = {key: names for key, names in (("inputs", arguments.wrt), ("outputs", arguments.of)) if names}
    gradient = narrowed if arguments.gradient or narrowed else None
    plan = _Plan(kind, query, gradient, bool(arguments.name), arguments.strict, None, None)
    if plan.gradient is not None and arguments.precision:
        raise usage("A gradient model keeps its source's precision. Leave --precision out.")
    if output is None:
        if arguments.url and not arguments.to and not arguments.no_checks:
            return plan
        return replace(plan, folder=Path("converted" if several else ""))
    if output.is_dir() or arguments.output.endswith("/"):
        return replace(plan, folder=output)
    if several and (is_header or output.suffix.lower() == ".onnx" or output.exists()):
        raise usage(f"For a folder or several models, -o names a folder, and {output} is a file's name.")
    return replace(plan, folder=output) if several else replace(plan, file=output)


def _publisher(client: Client, plan: _Plan, outputs: Outputs) -> Publisher:
    suffix = None if plan.gradient is None else "" if plan.is_named else "-gradient"
    return Publisher(client, outputs if plan.folder else None, plan.is_for_triton, suffix)


def _files(source: ModelSource) -> list[Path]:
    files = [*source.examples, *filter(None, [source.path, source.version_of and source.version_of / CONFIG_FILE])]
    with suppress(OSError):  # converting it reports that
        files += weights_of(source.path).values() if source.path and not source.skip_reason else ()
    return files


def _convert(client: Client, plan: _Plan, outputs: Outputs, source: ModelSource, report: Progress) -> Result:
    version = source.version if plan.is_for_triton else None
    if target := plan.output_path(source):
        outputs.check(target)
        if version:
            outputs.check(target.parent.parent / CONFIG_FILE)
        # An ONNX upload keeps its producer's name, so its earlier result is recognised later, by its content.
        if source.path and source.path.suffix != ".onnx":
            outputs.check_replaceable(target)
    model = (_store_if_passed if plan.is_strict else _store)(client, plan, source, report)
    if target:
        report("writing")
        with client.download(model["id"], plan.kind, plan.query) as (media_type, pieces):
            if plan.is_strict:  # after an upgrade, the download may have waited for a new build
                _check_passed(client.model(model["id"]))
            if version:
                write_version(outputs, target, version, model, pieces, is_zip=media_type == "application/zip")
                return Result(source, model, target)
            if media_type == "application/zip" and target.suffix == ".onnx":  # past 2 GB, with its weights
                target = target.with_suffix(".zip")
            with outputs.writing(target) as file:
                file.writelines(pieces)
    return Result(source, model, target)


def _store(client: Client, plan: _Plan, source: ModelSource, report: Progress) -> dict[str, Any]:
    if plan.gradient is None:
        return client.convert(source, report)
    forward = client.convert(source.named(None), report)
    # A name that comes from the file, and not from --name, is left for the forward model.
    name = source.fields.get("name")
    name = f"{name}-gradient" if name and not plan.is_named else name
    report("differentiating")
    return client.gradient(forward["id"], plan.gradient | {"name": name})


def _store_if_passed(client: Client, plan: _Plan, source: ModelSource, report: Progress) -> dict[str, Any]:
    """The real name is added last, since its clients would get the model at once."""
    name = source.fields.get("name")
    with client.temporary_name() if name else nullcontext() as temporary:
        model = _store(client, plan, source.named(temporary), report)
        if model["verification"].get("unfinished"):  # a repeated upload finishes the verification
            model = _store(client, plan, source.named(temporary), report)
        _check_passed(model)
        return without_name(_store(client, plan, source, report), temporary) if temporary else model


def _report(result: Result, url: str | None, *, as_json: bool) -> None:
    model = result.model or {}
    if as_json:
        print_json(model | {"output": result.output and str(result.output)})
        return
    report_model(result.source.label, model)
    if url:
        echo("Stored as ", (", ".join([*model["names"], model["id"]]), "bold"), f" at {url}")
    if result.output:
        report_written(result.output)


def _check_passed(model: dict[str, Any]) -> None:
    """Under --strict, only a model whose verification has passed is written or named."""
    verification = model["verification"]
    if (status := verification["status"]) == "passed":
        return
    if status == "withdrawn":
        raise CommandError(Exit.MODEL, "model_withdrawn", verification["detail"])
    if model["runtime"] == "torch":
        remedy = "Convert its file with --runtime onnxruntime, or leave --strict out."
    elif verification.get("unfinished"):
        remedy = "Convert its file again. If time ran out, use a smaller example or a higher --convert-timeout."
    else:
        remedy = "To accept the model as it is, leave --strict out."
    causes = [verification.get("detail"), *(w["detail"] for w in model["warnings"] if w["code"] == "training_mode")]
    detail = " ".join(filter(None, [f"--strict needs the verification to pass, and it is {status}.", *causes, remedy]))
    raise CommandError(Exit.MODEL, "not_verified", detail, id=model["id"], verification=verification)
