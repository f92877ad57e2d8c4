"""The server's handle on one node: it starts actors there, and copies files to and from it."""

from __future__ import annotations

import asyncio
import errno
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from engine.backends.onnxruntime.optimised_cache import CACHED_GRAPH
from engine.cluster.connection import DriverConnection
from engine.cluster.discovery import NodeInfo
from engine.cluster.transport.files import Digests, fetch, place_in, read_piece
from engine.cluster.transport.rpc import Handlers, LostError, OnMessage, Peer
from engine.convert.stages import STAGE_FILE
from engine.errors import disk_full
from engine.pool.local import unreadable_model
from engine.sandbox.platform import unconfined_reason
from engine.scheduler.types import Servable
from engine.settings import EngineSettings
from engine.store.folder import ModelFolder

_PREPARED = "prepared"


class NodeHandle:
    def __init__(self, info: NodeInfo, connection: DriverConnection, digests: Digests) -> None:
        self.info, self._connection, self._digests = info, connection, digests
        self._peers: list[Peer] = []
        self._leases = count(1)
        self._offers: list[dict[str, Path]] = []
        """The only files that the node may read, by digest: those of the models that are being copied to it."""
        self._builds: dict[int, Path] = {}
        self._cache_folder_name: str | None = None
        self.folder, self.memory = "", 0
        self.conversions = 0
        self.used = time.monotonic()
        self.agent = self.open({}, {"read": self._read, "stage": self._write_stage})

    def open(self, resources: dict[str, int], handlers: Handlers, on_message: OnMessage | None = None) -> Peer:
        """Starts an actor."""
        if self._peers and self.agent.closed.is_set():
            raise LostError
        peer = Peer(self._connection.open(self.info.id, resources), handlers, on_message)
        self._peers = [*(each for each in self._peers if not each.closed.is_set()), peer]
        return peer

    def close(self) -> None:
        for peer in self._peers:
            peer.close()

    async def start(self, settings: EngineSettings) -> None:
        must_confine = not unconfined_reason(settings)  # a server without a sandbox has already warned of it
        facts = await self.agent.call("start", settings.to_json(), must_confine)
        self.folder, self._cache_folder_name, self.memory = facts

    def lease(self) -> int:
        return next(self._leases)

    def release(self, lease: int) -> None:
        self.agent.tell("release", lease)

    async def send_model(self, lease: int, model: Servable, device: str) -> Servable:
        """Copies a model to the node until the lease is released, and returns it with its paths there."""
        files = {role: Path(path) for role, path in model.files.items() if not role.startswith(_PREPARED)}
        paths = {role: role for role in files}
        # The server's optimised cache is for its own CPU. One made by a node with this node's CPU may lie beside it.
        if device == "cpu" and self._cache_folder_name and "graph" in files:
            folder = files["graph"].parent / self._cache_folder_name
            if (folder / CACHED_GRAPH).exists():
                files |= {f"{_PREPARED}/{path.name}": path for path in folder.glob("*")}
                paths |= {"prepared": f"{_PREPARED}/{CACHED_GRAPH}", "prepared_folder": _PREPARED}
        there = await self._send(lease, files)
        return model._replace(files={role: f"{there}/{path}" for role, path in paths.items()})

    async def convert(self, folder: ModelFolder, build: Path) -> None:
        """Converts on the node into `build`, and keeps the stage file there in step with the node's."""
        with self._leased() as source, self._leased() as result:
            await self._send(source, {path.name: path for path in folder.path.glob("*") if path.is_file()})
            self._builds[result] = build
            try:
                manifest = await self.agent.call("convert", source, result)
                for name, (digest, size) in manifest.items():
                    await fetch(self.agent, digest, size, place_in(build, name))
            except OSError as error:
                raise disk_full() if error.errno in (errno.ENOSPC, errno.EDQUOT) else error from None
            finally:
                self.used = time.monotonic()
                del self._builds[result]
                (build / STAGE_FILE).unlink(missing_ok=True)

    @contextmanager
    def _leased(self) -> Iterator[int]:
        lease = self.lease()
        try:
            yield lease
        finally:
            self.release(lease)

    async def _send(self, lease: int, files: Mapping[str, Path]) -> str:
        with _reading():
            manifest = {name: await self._digests.of(path) for name, path in files.items()}
        self._offers.append(offer := {manifest[name][0]: path for name, path in files.items()})
        try:
            return str(await self.agent.call("assemble", lease, manifest))
        finally:
            self._offers.remove(offer)

    async def _read(self, digest: str, offset: int) -> bytes:
        # Two models may share a file, and one of them may have been deleted.
        path = next((offer[digest] for offer in self._offers if digest in offer and offer[digest].exists()), None)
        if path is None:
            raise unreadable_model(FileNotFoundError())
        with _reading():
            return await asyncio.to_thread(read_piece, path, offset)

    async def _write_stage(self, lease: int, stage: str) -> None:
        if build := self._builds.get(lease):
            with suppress(OSError):
                (build / STAGE_FILE).write_text(stage)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable_model(error) from None
