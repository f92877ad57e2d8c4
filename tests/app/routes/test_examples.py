"""Every example in the OpenAPI document, sent as Swagger UI fills it in."""

from tests.support.models import one_node
from tests.support.processing import encoder_file, tokenizer_file
from tests.support.service import succeeded

OTHER = one_node("Abs", "float32", ["example"])
TYPED = {"/convert": {}, "/infer": {"inputs_json": "[1]"}}
"""What a user has to type in each form, besides choosing a file."""


def examples(described):
    """The values that Swagger UI offers for a parameter, a field or a body."""
    schema = described.get("schema", described)
    values = [each["value"] for each in described.get("examples", {}).values()] if "schema" in described else []
    values += [each["example"] for each in (described, schema) if "example" in each]
    return (
        values or schema.get("examples") or ([schema["default"]] if "default" in schema else schema.get("enum", [])[:1])
    )


def bodies(path, operation):
    content = operation.get("requestBody", {}).get("content", {})
    if form := content.get("multipart/form-data"):
        filled = {
            name: values[0] for name, field in form["schema"]["properties"].items() if (values := examples(field))
        }
        yield {"data": filled | TYPED[path], "files": {"model": ("other.onnx", OTHER)}}
    if "application/json" in content:
        assert examples(content["application/json"]), path
        yield from ({"json": value} for value in examples(content["application/json"]))
    if not content:
        yield {}


def served(service):
    models = succeeded(service.client.get("/models"))["models"]
    return {
        name: (model["id"], model.get("batching"), model.get("default_versions", {}).get(name.partition(":")[0]))
        for model in models
        for name in model["names"]
    }


def test_every_example_succeeds_and_changes_no_other_model(service, mlp):
    files = {"model": ("model", encoder_file()), "tokenizer": ("tokenizer", tokenizer_file())}
    succeeded(service.client.post("/convert", files=files, data={"name": "minilm", "pooling": "mean"}))
    succeeded(service.convert(one_node("Neg", "float32", ["example"]), name="by-hand"))
    job = service.client.post("/convert", files={"model": ("m", OTHER)}, headers={"Prefer": "respond-async"}).json()
    typed = {"ref": "by-hand", "name": "by-hand", "id": job["id"]}
    before, paths = served(service), service.client.get("/openapi.json").json()["paths"]
    del before["by-hand:1"]
    operations = [(method, path, operation) for path in paths for method, operation in paths[path].items()]
    for method, path, operation in sorted(operations, key=lambda each: each[0] == "delete"):
        parameters = [each for each in operation.get("parameters", ()) if each["in"] != "header"]
        filled = {each["name"]: values[0] for each in parameters if (values := examples(each))}
        url = path.format_map(typed | ({"name": "imported"} if method == "put" else {}) | filled)
        query = {name: value for name, value in filled.items() if f"{{{name}}}" not in path}
        for body in bodies(path, operation):
            reply = service.client.request(method, url, params=query, **body)
            assert reply.is_success, (method, url, reply.text)
    added = {name for name in served(service) if name not in before}
    assert {name: state for name, state in served(service).items() if name not in added} == before
    assert {name.partition(":")[0] for name in added} <= {"imported", "backup", "backup-2"}
    for name in added:
        service.client.delete(f"/models/{name}")
    assert service.client.get("/v2/models/mlp/ready").is_success


def test_a_form_takes_a_field_or_its_alias_and_not_both(service, mlp):
    for fields in ({"model": "mlp", "stored_model": "mlp"}, {"stored_model": "mlp", "inputs_json": "[[1, 2, 3, 4]]"}):
        reply = service.client.post("/infer", data=fields, files={"inputs": ("x.json", b"[[1, 2, 3, 4]]")})
        assert "not both" in reply.json()["detail"]
