import json
from dataclasses import dataclass

import pytest

from app.cli import run


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def graphferry(service, tmp_path, monkeypatch, capsys):
    """Runs a command in this process and in an empty folder, against the shared server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHFERRY_URL", service.url)
    for variable in ("GRAPHFERRY_API_KEY", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)

    def call(*words):
        capsys.readouterr()
        return Ran(run([str(word) for word in words]), *capsys.readouterr())

    return call
