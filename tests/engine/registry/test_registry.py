"""The registry over a real store, with fake converters."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from engine.errors import Code, GraphferryError
from engine.options import Options
from engine.pool.pool import Pool
from engine.registry.registry import ModelRegistry
from engine.settings import EngineSettings
from engine.store.folder import BuildSpec
from engine.store.publication import Publication
from engine.store.store import Store

SPEC = BuildSpec("digest", ["ranks"], Options())


def with_registry(root, run, scenario):
    async def main():
        with closing(Store(root)) as store:
            return await scenario(ModelRegistry(store, SimpleNamespace(run=run), Pool(EngineSettings())))

    return asyncio.run(main())


async def upload(registry, example=b""):
    async with registry.store.staging() as staged:
        staged.source.touch()
        staged.example(0).write_bytes(example)
        return await registry.add(SPEC, staged, Publication())


@pytest.mark.parametrize(("code", "tries"), [(Code.LIMIT_EXCEEDED, 1), (Code.WORKER_CRASHED, 3)])
def test_uploads_at_once_share_a_refusal_that_is_their_own_fault(tmp_path, code, tries):
    converted = []

    async def refuse(folder, _):
        converted.append(example := folder.example(0).read_bytes())
        await asyncio.sleep(0)
        raise GraphferryError(code, example.decode())

    async def scenario(registry):
        uploads = (upload(registry, example) for example in (b"a", b"a", b"b", b"a"))
        errors = await asyncio.gather(*uploads, return_exceptions=True)
        assert [error.detail for error in errors] == list("aaba")
        assert converted.count(b"a") == tries
        with pytest.raises(GraphferryError):
            await upload(registry, b"a")
        assert converted.count(b"a") == tries + 1

    with_registry(tmp_path, refuse, scenario)
