"""`graphferry backup`."""

from __future__ import annotations

import sqlite3
from argparse import Namespace
from pathlib import Path

from app.cli.errors import CommandError, Exit, as_failure
from app.cli.terminal import print_json, table
from engine.errors import Code, GraphferryError
from engine.store.backup import back_up


def run(arguments: Namespace) -> Exit:
    try:
        models = back_up(Path(arguments.data_dir).expanduser(), Path(arguments.folder))
    except GraphferryError as error:
        raise as_failure(error, Exit.USAGE if error.code == Code.BAD_REQUEST else Exit.MODEL) from None
    except sqlite3.Error as error:
        raise CommandError(Exit.SERVER, Code.INTERNAL_ERROR, f"The names could not be copied: {error}.") from None
    damaged = {model_id: name for model_id, name in models.items() if name}
    if arguments.json:
        print_json({"folder": arguments.folder, "models": list(models), "damaged": damaged})
    else:
        rows = [["damaged", f"{name} of model {model_id}"] for model_id, name in damaged.items()]
        table([["folder", arguments.folder], ["models", str(len(models))], *rows])
    return Exit.MODEL if damaged else Exit.OK
