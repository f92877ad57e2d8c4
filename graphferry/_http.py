"""A connection to a server, with its failures as our exceptions.

Every call is written once, as a coroutine. On a `BlockingConnection` it never suspends, so `finish` runs it without an
event loop.
"""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any, TypeVar
from urllib.parse import quote

import httpx

from graphferry.errors import GraphferryError, ServerError, UnreachableError, bad_request, from_problem

_T = TypeVar("_T")
_CONNECT_SECONDS, _CANCEL_SECONDS, _POLL_SECONDS = 10, 3, 0.1


def finish(call: Coroutine[Any, Any, _T]) -> _T:
    try:
        call.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("A blocking call was suspended")


def escaped(reference: str) -> str:
    """Dots are escaped too, so that `..` is not taken for the parent path."""
    return quote(reference, safe=":", errors="replace").replace(".", "%2E")


def model_path(reference: str) -> str:
    return f"/models/{escaped(reference)}"


class Connection(ABC):
    def __init__(self, url: str, api_key: str | None, timeout: float | None = None) -> None:
        address = _address(url)
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self._url_of = lru_cache(lambda path: httpx.URL(str(address).rstrip("/") + path))
        """Cached, since parsing a URL is about a sixth of a small call's work."""
        if (key := (api_key or "").strip()) and not (key.isascii() and key.isprintable()):
            raise bad_request("The API key has a character that a header cannot carry. Copy it again.")
        # No proxy for this machine, except that HTTPS needs the environment's certificate settings.
        is_direct = address.host in ("localhost", "127.0.0.1", "::1") and address.scheme == "http"
        self._open(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)),
            trust_env=not is_direct,
        )

    @abstractmethod
    def _open(self, **options: Any) -> None: ...

    @abstractmethod
    async def _request(self, method: str, url: httpx.URL, **options: Any) -> httpx.Response: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[[], _T]) -> _T:
        """Does slow work without holding up an event loop."""

    @abstractmethod
    async def download(self, path: str, query: dict[str, str], file: IO[bytes]) -> str:
        """Returns the media type."""

    @abstractmethod
    async def close(self) -> None: ...

    async def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._failures():
            return self._checked(await self._request(method, self._url_of(path), **options))

    async def json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        return self._parsed(await self.send(method, path, **options))

    async def convert(self, form: dict[str, Any], on_stage: Callable[[str | None], None] = lambda _: None) -> str:
        """Runs a conversion as a job, and returns the model's id. The job is cancelled if the caller is interrupted."""
        job = await self.json("POST", "/convert", headers={"Prefer": "respond-async"}, **form)
        path = f"/jobs/{escaped(job['id'])}"
        try:
            while job["status"] in ("queued", "running"):
                on_stage(job["stage"])
                await self._sleep(_POLL_SECONDS)
                job = await self.json("GET", path)
        except (KeyboardInterrupt, SystemExit, asyncio.CancelledError):
            with suppress(GraphferryError):
                await self.send("DELETE", path, timeout=_CANCEL_SECONDS)
            raise
        if job["error"]:
            raise from_problem(job["error"])
        if job["status"] != "succeeded":
            raise ServerError("cancelled", "The conversion was cancelled on the server.")
        return str(job["model"])

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            detail = f"No server answers at {self.url} ({error}). Start one with `graphferry serve`, or check the URL."
            raise UnreachableError("unreachable", detail) from None
        except httpx.TimeoutException:
            raise from_problem({"code": "timeout", "detail": f"{self.url} did not answer in time. Retry."}) from None
        except httpx.HTTPError as error:
            detail = f"The connection to {self.url} broke ({str(error) or type(error).__name__}). Retry."
            raise UnreachableError("unreachable", detail) from None

    def _checked(self, reply: httpx.Response) -> httpx.Response:
        if reply.is_success:
            return reply
        problem = self._parsed(reply)
        if "error" in problem:  # as /v2 calls it
            problem["detail"] = problem.pop("error")
        if not {"code", "detail"} <= problem.keys():
            raise self._not_graphferry(reply)
        raise from_problem(problem | {"status": reply.status_code})

    def _parsed(self, reply: httpx.Response) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(content := reply.json(), dict):
                return content
        raise self._not_graphferry(reply)

    def _not_graphferry(self, reply: httpx.Response) -> UnreachableError:
        moved = f", pointing to {reply.headers['location']}" if reply.has_redirect_location else ""
        detail = f"{self.url} answered {reply.status_code}{moved}, and not as graphferry does. Check the URL."
        return UnreachableError("unreachable", detail)


class BlockingConnection(Connection):
    def _open(self, **options: Any) -> None:
        self._http = httpx.Client(**options)

    async def _request(self, method: str, url: httpx.URL, **options: Any) -> httpx.Response:
        return self._http.request(method, url, **options)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], _T]) -> _T:
        return work()

    @contextmanager
    def stream(self, path: str, query: dict[str, str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Yields the media type, and the content in chunks."""
        with self._failures(), self._http.stream("GET", path, params=query) as reply:
            if not reply.is_success:
                reply.read()
            yield self._checked(reply).headers.get("content-type", ""), reply.iter_bytes()

    async def download(self, path: str, query: dict[str, str], file: IO[bytes]) -> str:
        with self.stream(path, query) as (media_type, chunks):
            file.writelines(chunks)
        return media_type

    async def close(self) -> None:
        self._http.close()


class AsyncConnection(Connection):
    def _open(self, **options: Any) -> None:
        self._http = httpx.AsyncClient(**options)

    async def _request(self, method: str, url: httpx.URL, **options: Any) -> httpx.Response:
        return await self._http.request(method, url, **options)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], _T]) -> _T:
        return await asyncio.to_thread(work)

    async def download(self, path: str, query: dict[str, str], file: IO[bytes]) -> str:
        with self._failures():
            async with self._http.stream("GET", path, params=query) as reply:
                if not reply.is_success:
                    await reply.aread()
                async for chunk in self._checked(reply).aiter_bytes():
                    file.write(chunk)
        return str(reply.headers.get("content-type", ""))

    async def close(self) -> None:
        await self._http.aclose()


def _address(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        address = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 1 << 16:
            return address.copy_with(query=None, fragment=None)
    raise bad_request(f"The server's URL must look like http://localhost:8000, not {url!r}.")
