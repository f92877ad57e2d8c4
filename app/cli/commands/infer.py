"""`graphferry infer`."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from app.cli.connecting import connect
from app.cli.errors import Exit, usage
from app.cli.files.inputs import read_images, read_inputs
from app.cli.files.outputs import Outputs
from app.cli.files.results import report_results, save_results
from app.cli.reports import report_warnings, report_written
from app.cli.sources import source_of
from app.cli.terminal import print_json, progress


def run(arguments: Namespace) -> Exit:
    source = source_of(arguments.model).with_flags(arguments, named=False)
    words = [*arguments.inputs, *arguments.flagged_inputs]
    parts = _parts(arguments, images := read_images(words))
    inputs, files = (None, []) if images or (arguments.text and not words) else read_inputs(words)
    outputs = Outputs([*files, *source.examples, *source.files.values(), *filter(None, [source.path])])
    if target := arguments.output and Path(arguments.output):
        outputs.check(target)
        if target.suffix.lower() not in (".npz", ".npy", ".json"):
            raise usage(f"-o takes a .npz, .npy or .json file, not {target}.")
    with connect(arguments, [source]) as client, progress(source.label) as report:
        reply = client.infer(source, inputs, json.dumps(arguments.only) if arguments.only else "", report, parts)
    report_warnings(reply.get("warnings", ()), stderr=True)
    if target:
        with outputs.writing(target) as file:
            save_results(reply, target.suffix.lower(), file)
    if arguments.json:
        print_json(reply)
    else:
        is_brief = target or "top" in reply
        report_results(reply, values="none" if is_brief else "some" if sys.stdout.isatty() else "all")
        if target:
            report_written(target)
    return Exit.OK


def _parts(arguments: Namespace, images: list[bytes]) -> list[tuple[str, bytes | str]]:
    """The form's fields for text, images and labels."""
    parts: list[tuple[str, bytes | str]] = [("image", image) for image in images]
    parts += [("text", os.fsencode(text)) for text in arguments.text or ()]
    options = {"truncate": arguments.truncate and "true", "top_k": arguments.top_k}
    return parts + [(name, value) for name, value in options.items() if value]
