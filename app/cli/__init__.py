"""The `graphferry` command. Each subcommand is a client of the HTTP API, and is imported only when it runs."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from app.cli.errors import FAILURES, Exit, as_failure
from app.cli.flags import parse


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # raises, so that clean-up code runs
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit
        code = Exit.PIPE_CLOSED
    sys.exit(code)


def run(words: Sequence[str]) -> Exit:
    try:
        arguments = parse(words)
        code: Exit = import_module(f"app.cli.commands.{arguments.command}").run(arguments)
        return code
    except BrokenPipeError:
        raise
    except FAILURES as error:
        failure = as_failure(error, Exit.USAGE)

    from app.cli.reports import report_failure  # noqa: PLC0415

    report_failure(failure, as_json="--json" in words)
    return failure.exit_code
