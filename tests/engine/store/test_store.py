import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from engine.errors import GraphferryError
from engine.store.names import Names
from engine.store.publication import Publication
from engine.store.store import Store

DESCRIPTION = '{"runtime": "torch", "revision": "", "inputs": [], "outputs": [], "graph": {"nodes": []}}'
FIRST, SECOND = "a" * 16, "b" * 16


def add(store, model_id, name=None):
    staged = store.stage()
    staged.source.write_bytes(bytes(600_000))
    staged.build(1).mkdir()
    (staged.build(1) / "model.json").write_text(DESCRIPTION)
    asyncio.run(store.add(model_id, staged, name))


def test_the_limit_holds_across_a_restart_and_deleting_makes_room(tmp_path):
    with closing(Store(tmp_path, limit_mb=1)) as store:
        add(store, FIRST)
    with closing(Store(tmp_path, limit_mb=1)) as store:
        with pytest.raises(GraphferryError, match="--max-store-mb") as raised:
            add(store, SECOND)
        assert (raised.value.code, store.ids()) == ("store_full", [FIRST])
        asyncio.run(store.delete(FIRST))
        add(store, SECOND)


def test_nothing_is_published_if_the_name_cannot_be_written(tmp_path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError

    monkeypatch.setattr(Names, "add", fail)
    with closing(Store(tmp_path)) as store:
        with pytest.raises(sqlite3.OperationalError):
            add(store, FIRST, "net")
        assert store.ids() == []
        add(store, FIRST)
        with pytest.raises(sqlite3.OperationalError):
            asyncio.run(store.publish(FIRST, Publication("net", batching=False)))
        assert not store.folder(FIRST).no_batching.exists()


def test_a_name_whose_model_is_missing_can_be_deleted(tmp_path):
    with closing(Store(tmp_path)) as store:
        add(store, FIRST, "net")
        add(store, SECOND, "net")
        store.folder(FIRST).path.rename(tmp_path / "elsewhere")
        asyncio.run(store.delete("net"))
        assert (store.ids(), store.versions("net")) == ([], [])


def test_any_leftover_is_removed_and_no_link_is_followed(tmp_path, monkeypatch):
    data, outside = tmp_path / "data", tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").touch()
    Store(data).close()
    monkeypatch.chdir(data / "staging")
    for _ in range(1100):  # deeper than Python recurses, and than a path may be long
        Path("deeper").mkdir()
        monkeypatch.chdir("deeper")
    Path("link").symlink_to(outside)
    Path("closed").mkdir(0)
    Store(data).close()
    assert not list((data / "staging").iterdir())
    assert (outside / "kept").exists()
