import asyncio
import io
import os
import zipfile

from app.routes.models.download import download
from engine.scheduler.types import Servable
from engine.store.reader import StoredModel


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
