"""`graphferry infer`."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from pathlib import Path

from app.cli.connecting import connect
from app.cli.errors import Exit, usage
from app.cli.files.inputs import read_inputs
from app.cli.files.outputs import Outputs
from app.cli.files.results import report_results, save_results
from app.cli.reports import report_warnings, report_written
from app.cli.sources import source_of
from app.cli.terminal import print_json, progress


def run(arguments: Namespace) -> Exit:
    source = source_of(arguments.model).with_flags(arguments, named=False)
    inputs, files = read_inputs([*arguments.inputs, *arguments.flagged_inputs])
    outputs = Outputs([*files, *source.examples, *filter(None, [source.path])])
    if target := arguments.output and Path(arguments.output):
        outputs.check(target)
        if target.suffix.lower() not in (".npz", ".npy", ".json"):
            raise usage(f"-o takes a .npz, .npy or .json file, not {target}.")
    with connect(arguments, [source]) as client, progress(source.label) as report:
        reply = client.infer(source, inputs, json.dumps(arguments.only) if arguments.only else "", report)
    report_warnings(reply.get("warnings", ()), stderr=True)
    if target:
        with outputs.writing(target) as file:
            save_results(reply, target.suffix.lower(), file)
    if arguments.json:
        print_json(reply)
    else:
        report_results(reply, values="none" if target else "some" if sys.stdout.isatty() else "all")
        if target:
            report_written(target)
    return Exit.OK
