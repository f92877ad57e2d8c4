"""`graphferry serve`."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import fields

from app.cli.errors import Exit, usage
from app.settings import Settings
from engine.convert.service.prestart import prestart


def run(arguments: Namespace) -> Exit:
    settings = Settings(**{entry.name: getattr(arguments, entry.name) for entry in fields(Settings)})
    models = _store_models(arguments) if arguments.models else []

    with prestart(settings):
        from app.server import serve  # noqa: PLC0415 - this import overlaps with the converter's start

        if reason := serve(settings, load=models):
            sys.exit(reason)
    return Exit.OK


def _store_models(arguments: Namespace) -> list[str]:
    """Returns their ids. An embedded server stores them first, so that the real one never answers without them."""
    from app.cli import connecting  # noqa: PLC0415 - a server that is given no models does not need these
    from app.cli.batch import folders, runner  # noqa: PLC0415
    from app.cli.batch.triton_publisher import Publisher, check_not_outdated  # noqa: PLC0415

    sources = folders.find_sources(arguments.models, arguments, named=True)
    if missing := [source.label for source in sources if source.is_stored]:
        raise usage(f"There is no file {missing[0]}.")
    with connecting.connect(arguments, data_dir=arguments.data_dir) as client:
        results = runner.convert_all(
            sources, lambda each, report: runner.Result(each, client.convert(each, report)), Publisher(client)
        )
        check_not_outdated(client, results)
        names = dict.fromkeys(result.source.fields["name"] for result in results if result.model)
        defaults = [client.model(name)["id"] for name in names]
    for result in results:
        if result.error and result.source.label in arguments.models:  # a folder may hold some that do not convert
            result.error.detail = f"{result.source.label}: {result.error.detail}"
            raise result.error
    runner.report_all(results, stored=True)
    return defaults or sys.exit(Exit.MODEL)
