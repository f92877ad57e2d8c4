"""The files in deploy/, against the schemas that Compose and Kubernetes publish."""

import json
import subprocess
import sys
from importlib.metadata import version

import kubernetes_validate
import pytest
import yaml

from engine.settings import parse_ray_address
from tests.support.cluster.manifest import MANIFEST, faults

DEPLOY = MANIFEST.parent
CLUSTER, *OTHERS = yaml.safe_load_all(MANIFEST.read_text())
PLAIN = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
PODS = [
    {"apiVersion": "v1", "kind": "Pod", **group["template"]}
    for group in (CLUSTER["spec"]["headGroupSpec"], *CLUSTER["spec"]["workerGroupSpecs"])
]
AUTOSCALER = """
import json, sys
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr as derive
print(json.dumps(derive(json.load(sys.stdin))["available_node_types"]))
"""


def test_the_compose_file_follows_the_compose_specification():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    subprocess.run([*command, DEPLOY / "compose.yaml", DEPLOY.parent / "compose.yaml"], check=True)
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert {parse_ray_address(each["environment"]["GRAPHFERRY_RAY"]) for each in services.values()} == {"head:6379"}
    assert [name for name, each in services.items() if "ports" in each] == ["front"]


@pytest.mark.parametrize("resource", [*PLAIN, *OTHERS, *PODS], ids=lambda resource: resource["kind"])
def test_the_manifest_follows_the_schemas_of_kubernetes(resource):
    kubernetes_validate.validate(resource, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"misspelt": 1}}, "1.33", strict=True)


def test_every_ray_container_has_the_token_in_env():
    """KubeRay gives a worker's init container the worker's `env`, and not its `envFrom`."""
    for container in (CLUSTER["spec"]["autoscalerOptions"], *(pod["spec"]["containers"][0] for pod in PODS)):
        variables = {each["name"]: each for each in container["env"]}
        assert variables["RAY_AUTH_TOKEN"]["valueFrom"]["secretKeyRef"]["key"] == "RAY_AUTH_TOKEN"


def test_the_plain_deployment_fits_the_image():
    image, (container,) = (DEPLOY.parent / "Dockerfile").read_text(), PLAIN[0]["spec"]["template"]["spec"]["containers"]
    assert f"EXPOSE {' '.join(str(port['containerPort']) for port in container['ports'])}\n" in image
    assert f"GRAPHFERRY_DATA_DIR={container['volumeMounts'][0]['mountPath']} " in image
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image  # where GKE mounts the driver


def test_ray_s_autoscaler_reads_the_cluster_as_meant():
    resource = CLUSTER | {"metadata": CLUSTER["metadata"] | {"namespace": "default"}}
    kinds = json.loads(subprocess.check_output([sys.executable, "-c", AUTOSCALER], input=json.dumps(resource).encode()))
    assert kinds["headgroup"]["resources"].get("CPU", 0) == 0
    assert (kinds["gpu"]["min_workers"], kinds["gpu"]["max_workers"], kinds["gpu"]["resources"]["GPU"]) == (1, 8, 1)


def test_the_image_and_the_manifest_have_the_ray_that_is_tested():
    assert f"ray[default]=={version('ray')}" in (DEPLOY / "Dockerfile").read_text()
    assert CLUSTER["spec"]["rayVersion"] == version("ray")


def test_the_check_against_a_definition_finds_unknown_fields_and_wrong_types():
    groups = {"type": "array", "items": {"type": "object", "properties": {"replicas": {"type": "integer"}}}}
    schema = {"properties": {"apiVersion": {"type": "string"}, "groups": groups}}
    definition = {"spec": {"group": "ray.io", "versions": [{"name": "v1", "schema": {"openAPIV3Schema": schema}}]}}
    found = faults(definition, {"apiVersion": "ray.io/v1", "groups": [{"replicas": 1}, {"replicas": "1"}, {"replica": 1}]})  # fmt: skip
    assert [fault.partition(":")[0] for fault in found] == ["$.groups[1].replicas", "$.groups[2]"]
