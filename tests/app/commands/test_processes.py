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
from benchmarks.service import COMMAND, serving
from engine.confine.platform import obstacle
from tests.app.processes import eventually, is_gone
from tests.models import from_source


def test_help_loads_no_library():
    script = "import sys, app.cli\ntry: app.cli.run(['convert', '--help'])\nfinally: print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert "app.settings" in loaded
    assert not {"numpy", "httpx", "rich", "fastapi", "pydantic", "asyncio"} & {*loaded}


def test_doctor_finds_this_machine_fit_for_the_cpu(capsys):
    assert run(["doctor", "--device", "cpu"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["warning" if obstacle() else "ok", "sandbox"] in rows
    assert sum(status == "ok" for status, _ in rows) >= 2


def test_a_key_comes_from_the_flag_or_the_variable(monkeypatch, capsys):
    monkeypatch.delenv("GRAPHFERRY_API_KEY", raising=False)
    with serving("--device", "cpu", "--workers", "1", "--api-key", "right", ready="/healthz") as service:
        models = ["models", "--url", service.url.removeprefix("http://") + "/"]
        assert [run(models), run([*models, "--api-key", "wrong"]), run([*models, "--api-key", "right"])] == [4, 4, 0]
        assert "GRAPHFERRY_API_KEY" in capsys.readouterr().err
        monkeypatch.setenv("GRAPHFERRY_API_KEY", "right,other\n")
        assert run(models) == 0


@pytest.mark.parametrize(
    ("number", "moment", "code"),
    [(signal.SIGINT, b"loading the model", 130), (signal.SIGKILL, b"waiting for the converter", -signal.SIGKILL)],
)
def test_a_private_server_shows_progress_and_leaves_nothing_behind(tmp_path, number, moment, code):
    (tmp_path / "endless.pt").write_bytes(from_source("for _ in range(1000000000000):\n    x = x + 1\nreturn x"))
    (tmp_path / "x.json").write_text("[1.0]")
    before = set(tmp_path.iterdir())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRAPHFERRY_")}
    environment |= {"TMPDIR": str(tmp_path), "HOME": str(tmp_path), "TERM": "xterm", "COLUMNS": "120"}
    screen, terminal = pty.openpty()
    command = [COMMAND, "convert", "endless.pt", "--example", "x.json"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=terminal) as process:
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
    assert (process.returncode, b"Traceback" in shown) == (code, False)
    assert len(family) >= 3
    if number == signal.SIGKILL:
        eventually(lambda: all(map(is_gone, family)))
    assert all(map(is_gone, family))
    assert set(tmp_path.iterdir()) == before
