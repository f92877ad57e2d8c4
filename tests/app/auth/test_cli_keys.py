"""The command line against a server with keys."""

from app.cli import run
from tests.app.clients import FULL, INFER


def test_a_key_comes_from_the_flag_or_the_variable(guarded, monkeypatch, capsys):
    monkeypatch.delenv("GRAPHFERRY_API_KEY", raising=False)
    server = ["--url", guarded.url.removeprefix("http://") + "/"]
    models = ["models", *server]
    assert [run(models), run([*models, "--api-key", "wrong"]), run([*models, "--api-key", FULL[0]])] == [4, 4, 0]
    assert "GRAPHFERRY_API_KEY" in capsys.readouterr().err
    monkeypatch.setenv("GRAPHFERRY_API_KEY", f"{FULL[0]},other\n")
    assert run(models) == 0
    monkeypatch.setenv("GRAPHFERRY_API_KEY", INFER[0])
    assert [run([*server, "infer", "neg", "[1, 2]"]), run([*models, "--delete", "neg"])] == [0, 4]
