"""Data folders as earlier releases wrote them."""

import hashlib
import json
import sqlite3
from contextlib import closing

import onnx
import onnx_ir as ir

from engine.graph.describe import describe

NARROWED = {
    "code": "precision_reduced",
    "detail": "ONNX Runtime has no kernel for LRN at this model's precision, so it computes with fewer digits.",
}


def write_old_model(root, name, source, graph=None, *, store_format=2, source_format="onnx", example=None, **changes):
    """`graph` is what `source` became, by default itself. `changes` go into the description. Gives the id.

    `example` is the digest that the request gives for one, and its content.
    """
    graph, digest = graph or source, hashlib.sha256(source).hexdigest()
    examples = json.dumps([example[0]] if example else [])
    request = f'{{"examples":{examples},"options":{{}},"sha256":"{digest}"}}'.encode()
    model_id = hashlib.sha256(request).hexdigest()[:16]
    description = {
        "runtime": "onnxruntime", "source": {"format": source_format, "sha256": digest, "bytes": len(source)},
        **describe(ir.from_proto(onnx.load_from_string(graph))),
        "constraints": [], "verification": {"status": "skipped", "runs": 0}, "warnings": [], "revision": "first",
    }  # fmt: skip
    if store_format > 1:
        description["batching"] = {"possible": False, "reason": "The graph could not be analysed."}
    files = {"source": source, "request.json": request, "build-1/model.onnx": graph, "build-1/model.json": json.dumps(description | changes).encode()}  # fmt: skip
    files |= {"example-0": example[1]} if example else {}
    (root / "models" / model_id / "build-1").mkdir(parents=True)
    for path, content in files.items():
        (root / "models" / model_id / path).write_bytes(content)
    (root / "format").write_text(f"{store_format}\n")
    with closing(sqlite3.connect(root / "names.sqlite", isolation_level=None)) as names:
        names.execute("CREATE TABLE IF NOT EXISTS versions (name TEXT NOT NULL, version INTEGER NOT NULL, id TEXT, PRIMARY KEY (name, version))")  # fmt: skip
        if name:
            names.execute("INSERT INTO versions VALUES (?, 1, ?)", [name, model_id])
    return model_id


def mark_unfinished(root, model_id):
    """As if the budget had cut its verification short."""
    path = max((root / "models" / model_id).glob("build-*/model.json"))
    verification = {"status": "partial", "runs": 1, "unfinished": True, "detail": "Probes were left out."}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"verification": verification}))
