"""The command with processes of its own."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from app.cli import run
from engine.sandbox.platform import unsupported_reason
from tests.app.processes import eventually, is_gone
from tests.support.models import from_source
from tests.support.service import COMMAND


def test_help_loads_no_library():
    script = "import sys, app.cli\ntry: app.cli.run(['convert', '--help'])\nfinally: print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert "app.settings" in loaded
    assert not {"numpy", "httpx", "rich", "fastapi", "pydantic", "asyncio"} & {*loaded}


def test_doctor_finds_this_machine_fit_for_the_cpu(capsys):
    assert run(["doctor", "--device", "cpu"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["warning" if unsupported_reason() else "ok", "sandbox"] in rows
    assert sum(status == "ok" for status, _ in rows) >= 2


def interrupted(folder, number, moment, *flags):
    """Signals an endless conversion once its terminal shows `moment`. The exit code, and the processes that it had."""
    (folder / "endless.pt").write_bytes(from_source("for _ in range(1000000000000):\n    x = x + 1\nreturn x"))
    (folder / "x.json").write_text("[1.0]")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRAPHFERRY_")}
    environment |= {"TMPDIR": str(folder), "HOME": str(folder), "TERM": "xterm", "COLUMNS": "120"}
    screen, terminal = pty.openpty()
    command = [COMMAND, "convert", "endless.pt", "--example", "x.json", *flags]
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while moment not in shown:
            shown += os.read(screen, 4096)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        with suppress(OSError):  # that is how a terminal says that it has been closed
            while piece := os.read(screen, 4096):
                shown += piece
    os.close(screen)
    assert b"Traceback" not in shown
    return process.returncode, family


@pytest.mark.parametrize(
    ("number", "moment", "code", "processes"),
    [(signal.SIGINT, b"endless.pt", 130, 1), (signal.SIGKILL, b"loading the model", -signal.SIGKILL, 3)],
)
def test_an_embedded_server_shows_progress_and_leaves_nothing_behind(tmp_path, number, moment, code, processes):
    ended, family = interrupted(tmp_path, number, moment)
    assert (ended, len(family) >= processes) == (code, True)
    if number == signal.SIGKILL:
        eventually(lambda: all(map(is_gone, family)))
    assert all(map(is_gone, family))
    assert {path.name for path in tmp_path.iterdir()} == {"endless.pt", "x.json"}


def test_ctrl_c_cancels_the_job_on_a_server(tmp_path, service):
    assert interrupted(tmp_path, signal.SIGINT, b"loading the model", "--url", service.url) == (130, [])
    eventually(lambda: service.client.get("/jobs").json()["jobs"][0]["status"] == "cancelled")
