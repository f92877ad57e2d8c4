import asyncio
from contextlib import closing

import pytest

from engine.store.publication import Publication
from engine.store.reader import StoreReader
from engine.store.store import Store
from tests.support.models import one_node
from tests.support.stores import write_old_model


@pytest.mark.parametrize("store_format", [1, 2])
def test_an_earlier_store_keeps_its_names_and_takes_a_pin_that_other_processes_see(tmp_path, store_format):
    first, second = (
        write_old_model(tmp_path, op, one_node(op, "float32", [2]), store_format=store_format) for op in ("Neg", "Abs")
    )
    with closing(Store(tmp_path)) as store:
        reader = StoreReader(tmp_path)
        asyncio.run(store.publish(second, Publication("Neg")))
        assert (reader.find("Neg").id, reader.names(second)) == (second, ["Abs:1", "Neg:2"])
        asyncio.run(store.set_default_version("Neg", 1))
        assert reader.find("Neg").id == first
    with closing(Store(tmp_path)) as store:
        assert (store.find("Neg").id, store.find("Abs").id) == (first, second)
