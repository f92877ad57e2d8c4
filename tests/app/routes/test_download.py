import asyncio
import io
import os
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from app.routes.models.download import download
from engine.backends.onnxruntime.session import Session
from engine.errors import GraphferryError
from engine.scheduler.types import Servable
from engine.store.reader import StoredModel
from tests.support.models import traced
from tests.support.parity import assert_same, refusal
from tests.support.service import succeeded


def test_checks_false_leaves_the_checks_out_of_the_download_only(service):
    table, ids = nn.Embedding(5, 2).requires_grad_(False), torch.tensor([[1, 4]])
    model = succeeded(service.convert(traced(table, ids)))
    url, negative = f"/models/{model['id']}/onnx", np.array([[-1]])
    reply = service.client.get(url, params={"checks": "false"})
    assert f"{model['id']}.onnx" in reply.headers["content-disposition"]
    assert b"check_" not in reply.content
    assert_same([Session(reply.content).run({"input": ids.numpy()})["output"]], [table(ids)])
    with pytest.raises(GraphferryError, match="an index is out of range"):
        Session(service.client.get(url).content).run({"input": negative})
    assert "an index is out of range" in service.infer(model, [negative]).json()["detail"]
    assert "checks" in refusal(service.client.get(url, params={"checks": "some"}), 400, "bad_request")


def test_a_model_that_has_no_checks_is_sent_as_it_is_stored(service, mlp):
    url = f"/models/{mlp['id']}/onnx"
    assert service.client.get(url, params={"checks": "false"}).content == service.client.get(url).content


def test_a_model_with_a_weights_file_is_a_zip_that_is_sent_in_pieces(tmp_path):
    files = {"model.onnx": b"graph", "model.onnx.data": os.urandom(5 << 20)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    response = download(StoredModel("id", tmp_path, "", [], [], Servable("", "onnxruntime", {}, 0)), "big")

    async def read():
        return [piece async for piece in response.body_iterator]

    pieces = asyncio.run(read())
    assert max(map(len, pieces)) < 2 << 20
    assert "big.zip" in response.headers["content-disposition"]
    with zipfile.ZipFile(io.BytesIO(b"".join(pieces))) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files
