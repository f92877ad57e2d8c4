"""Checks deploy/kuberay.yaml against KubeRay's own definition of a RayCluster, which no Python package holds.

kubectl get crd rayclusters.ray.io --output yaml | python -m tests.support.cluster.manifest
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml

MANIFEST = Path(__file__).resolve().parents[3] / "deploy" / "kuberay.yaml"


def faults(definition: dict[str, Any], resource: dict[str, Any]) -> list[str]:
    """Unknown fields too, which Kubernetes may drop without a word."""
    versions = {f"{definition['spec']['group']}/{each['name']}": each for each in definition["spec"]["versions"]}
    schema = versions[resource["apiVersion"]]["schema"]["openAPIV3Schema"]
    _close(schema)
    return [f"{error.json_path}: {error.message}" for error in jsonschema.Draft4Validator(schema).iter_errors(resource)]


def _close(schema: dict[str, Any]) -> None:
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    for inner in (*schema.get("properties", {}).values(), schema.get("items")):
        if inner:
            _close(inner)


if __name__ == "__main__":
    (cluster,) = (each for each in yaml.safe_load_all(MANIFEST.read_text()) if each["kind"] == "RayCluster")
    found = faults(yaml.safe_load(sys.stdin), cluster)
    print("\n".join(found) or f"{MANIFEST.name} follows the definition.")
    sys.exit(bool(found))
