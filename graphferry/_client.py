"""The clients. `AsyncClient` has the code, and `Client` runs the same methods on a connection that blocks."""

from __future__ import annotations

import functools
import tempfile
import zipfile
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from graphferry import _sequences
from graphferry._forms import forms
from graphferry._http import AsyncConnection, BlockingConnection, Connection, finish, model_path
from graphferry._inference import Target, decode, encode
from graphferry._types import ConvertOptions, FilePath, Model, Result
from graphferry.errors import InvalidInputError, ModelError, RequestError, UnsupportedOpError, VerificationError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_DEFAULT_URL = "http://localhost:8000"
_HEADERS = (".hpp", ".h", ".hh", ".hxx")
_MAX_INLINE_TENSOR_BYTES = 1024


class AsyncClient:
    """A client of a graphferry server, for asyncio. `timeout` is the seconds to wait for any reply."""

    _connection_type: type[Connection] = AsyncConnection

    def __init__(self, url: str = _DEFAULT_URL, api_key: str | None = None, *, timeout: float | None = None) -> None:
        self._connection = self._connection_type(url, api_key, timeout)
        self._targets: dict[str, Target] = {}

    async def convert(
        self, model: Any, example: Any = None, *, examples: Sequence[Any] = (), **options: Unpack[ConvertOptions]
    ) -> Model:
        """Converts, verifies and stores an nn.Module, a ScriptModule, an ExportedProgram or a file.

        An example is a tensor, a tuple of arguments, or a dict of them by name.
        """
        attempts = forms(model, [*([] if example is None else [example]), *examples], options)
        refusals: list[Exception] = []
        try:
            while form := await self._connection.offload(lambda: next(attempts, None)):
                try:
                    return await self.model(await self._connection.convert(form))
                except (UnsupportedOpError, VerificationError, InvalidInputError) as error:
                    refusals.append(error)
            raise refusals[0]
        finally:
            with suppress(ValueError):  # a cancelled call may leave it running in its thread
                attempts.close()

    async def infer(self, model: str | Model, /, *inputs: Any, **named: Any) -> Result:
        """Runs a model, given by its name, `name:version` or id, on inputs by position, by name, or in one dict.

        `text` or `images` may take their place. `truncate`, `top_k`, `outputs` and `timeout` are as in `POST /infer`.
        """
        reference = _reference(model)
        target = self._targets.get(reference) or await self._look_up(reference)
        try:
            if (result := await self._run(target, inputs, named)) is not None:
                return result
            current = await self._look_up(reference)
        except (RequestError, ModelError):
            current = await self._look_up(reference)
            if (current.model.id, current.version) == (target.model.id, target.version):
                raise
        result = await self._run(current.by_id(), inputs, named)  # the name has moved to another version
        assert result is not None
        return result

    def sequence(self, model: str | Model, id: int | str | None = None) -> _sequences.AsyncSequence:
        """A stream of calls whose state the server keeps. Use it in `async with`. Its id is random unless given."""
        reference = _reference(model)

        async def look_up(afresh: bool) -> Target:
            target = (not afresh and self._targets.get(reference)) or await self._look_up(reference)
            return target.for_sequence(reference)

        return _sequences.AsyncSequence(self._connection, reference, look_up, id)

    async def model(self, reference: str) -> Model:
        return Model.from_json(await self._connection.json("GET", _path(reference)))

    async def models(self) -> list[Model]:
        return list(map(Model.from_json, (await self._connection.json("GET", "/models"))["models"]))

    async def delete(self, model: str | Model) -> None:
        """Drops a version, all of a name's versions, or an id with every name."""
        await self._connection.send("DELETE", _path(model))

    async def save(self, model: str | Model, path: FilePath, *, checks: bool = True) -> Path:
        """Writes the ONNX file, and past 2 GB its weights to `<path>.data`. A path that ends in .hpp gets C++."""
        target = Path(path).expanduser().resolve()
        kind, query = ("cpp", {}) if target.suffix in _HEADERS else ("onnx", {"checks": str(checks).lower()})
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".graphferry-", dir=target.parent) as folder:
            with (download := Path(folder, target.name)).open("wb") as file:
                media_type = await self._connection.download(f"{_path(model)}/{kind}", query, file)
            if media_type == "application/zip":
                weights = await self._connection.offload(lambda: _unzip(download))
                weights.replace(target.with_name(weights.name))
            download.replace(target)
        return Path(path)

    async def aclose(self) -> None:
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _look_up(self, reference: str) -> Target:
        self._targets.pop(reference, None)
        model = await self.model(reference)
        del model.description["graph"]
        target = Target.of(reference, model)
        exact = replace(target, reference=f"{reference.partition(':')[0]}:{target.version}")
        if not target.is_described_by(await self._connection.json("GET", exact.v2_path)):
            return target.by_id()  # and is looked up for each call, since an id does not follow its name
        self._targets[reference] = target
        return target

    async def _run(self, target: Target, inputs: Sequence[Any], named: dict[str, Any]) -> Result | None:
        request = functools.partial(encode, target, inputs, named)
        options = await self._connection.offload(request) if "images" in named else request()
        return decode(target, await self._connection.send("POST", **options), named)


def _reference(model: str | Model) -> str:
    return model if isinstance(model, str) else model.id


def _path(model: str | Model) -> str:
    return model_path(_reference(model))


def _unzip(path: Path) -> Path:
    """Replaces a downloaded zip with its graph. Returns the weights' file, whose name is the graph's and `.data`."""
    import onnx_ir  # noqa: PLC0415

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
        path.unlink()
        model, weights = onnx_ir.load(Path(folder, "model.onnx")), f"{path.name}.data"
        onnx_ir.save(model, path, "protobuf", weights, _MAX_INLINE_TENSOR_BYTES)
    return path.with_name(weights)


class _NeverSuspending(AsyncClient):
    _connection_type = BlockingConnection


def _blocking(
    method: Callable[Concatenate[AsyncClient, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[Client, _P], _T]:
    @functools.wraps(method)
    def call(self: Client, /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return finish(method(self._client, *arguments, **keywords))

    return call


class Client:
    """A client of a graphferry server, which threads may share. `timeout` is the seconds to wait for any reply."""

    def __init__(self, url: str = _DEFAULT_URL, api_key: str | None = None, *, timeout: float | None = None) -> None:
        self._client = _NeverSuspending(url, api_key, timeout=timeout)

    convert = _blocking(AsyncClient.convert)
    infer = _blocking(AsyncClient.infer)
    model = _blocking(AsyncClient.model)
    models = _blocking(AsyncClient.models)
    delete = _blocking(AsyncClient.delete)
    save = _blocking(AsyncClient.save)
    close = _blocking(AsyncClient.aclose)

    def sequence(self, model: str | Model, id: int | str | None = None) -> _sequences.Sequence:
        """A stream of calls whose state the server keeps. Use it in `with`. Its id is random unless given."""
        return _sequences.Sequence(self._client.sequence(model, id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
