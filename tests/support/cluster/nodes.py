"""Real Ray nodes on loopback, with a token and a home of their own, for benchmarks and tests. None reaches outside."""

from __future__ import annotations

import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from engine.cluster.connection import QUIET

_CHECKOUT = Path(__file__).resolve().parents[3]
_START_SECONDS = 180


def _lasting_port() -> int:
    """Below those that the system hands out, so that no other process is given it while there is no head."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 20_000 + secrets.randbelow(10_000))):
            return port


@contextmanager
def suspended(processes: Sequence[psutil.Process]) -> Iterator[None]:
    def each(action: Callable[[psutil.Process], None]) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                action(process)

    each(psutil.Process.suspend)
    try:
        yield
    finally:
        each(psutil.Process.resume)


@dataclass
class RayNode:
    process: subprocess.Popen[bytes]
    id: str
    folder: Path
    """Where it keeps models."""

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                daemon = psutil.Process(self.process.pid)
                return [daemon, *daemon.children(recursive=True)]
        return []

    def kill(self) -> None:
        """All of its processes at one moment, as if its power had failed."""
        with suspended(family := self.family()):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.communicate()


class Cluster:
    def __init__(self, home: Path) -> None:
        self.home, self._port = home, _lasting_port()
        self.address = f"127.0.0.1:{self._port}"
        self.nodes: list[RayNode] = []
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # or Ray asks which cloud this is
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GRAPHFERRY_"))}
        self.environment = inherited | QUIET | {
            "HOME": str(home), "RAY_TMPDIR": str(home), "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }  # fmt: skip
        """For every process that joins it."""

    def add(self, *, head: bool = False, cpus: int = 1, gpus: int = 0, name: str = "", **variables: str) -> RayNode:
        """A node that takes the `name` of an earlier one has its disk."""
        folder = self.home / (name or f"node-{len(self.nodes)}")
        role = "head" if head else "member"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.support.cluster.daemon", role, *map(str, (self._port, cpus, gpus))],
            env=self.environment | {"PYTHONPATH": str(_CHECKOUT), "GRAPHFERRY_NODE_DIR": str(folder)} | variables,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True,
        )  # fmt: skip
        self.nodes.append(node := RayNode(process, "", folder))
        assert process.stdout
        if select.select([process.stdout], [], [], _START_SECONDS)[0]:
            node.id = process.stdout.readline().decode().strip()
        if not node.id:
            raise RuntimeError("A Ray node did not start")
        return node

    def kill(self) -> None:
        for node in self.nodes:
            if node.process.returncode is None:
                node.kill()


@contextmanager
def loopback_cluster() -> Iterator[Cluster]:
    """With no node yet. Its home is in the system's temporary folder, since a socket's path must be short."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        cluster = Cluster(Path(home))
        try:
            yield cluster
        finally:
            cluster.kill()
