"""Which server a command talks to."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from app.cli.embedded_server import embedded_server
from app.cli.errors import CommandError, usage
from app.cli.sources import ModelSource
from app.settings import add_flags

if TYPE_CHECKING:
    from app.cli.client import Client

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextmanager
def connect(
    arguments: Namespace,
    sources: Sequence[ModelSource] = (),
    *,
    needs_store: bool = False,
    data_dir: Path | None = None,
) -> Iterator[Client]:
    """Uses --url if it is given. Otherwise stored models mean this machine's server, and files an embedded one."""
    stored = [source.label for source in sources if source.is_stored]
    given = getattr(arguments, "url", None)
    with ExitStack() as stack:
        if given or needs_store or stored:
            url, key = given or _local_url(), arguments.api_key
        else:
            url, key = stack.enter_context(embedded_server(arguments, data_dir))

        from app.cli.client import Client  # noqa: PLC0415 - httpx loads while the embedded server starts

        client = stack.enter_context(closing(Client(url, key)))
        if stored and not given:
            _check_present(client, stored[0])
        yield client


def _check_present(client: Client, word: str) -> None:
    """With no --url and no local server, `word` is more likely a mistyped path than the name of a stored model."""
    try:
        client.get("/healthz")
    except CommandError as error:
        raise usage(f"There is no file {word}, so it was taken for a stored model. {error.detail}") from None


def _local_url() -> str:
    """Where `graphferry serve` listens, given this environment and no flags."""
    parser = ArgumentParser(prog="graphferry")
    add_flags(parser, ("host", "port"))
    address = parser.parse_args([])
    host = _EVERY_ADDRESS.get(address.host, address.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{address.port}"
