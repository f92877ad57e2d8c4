"""What the gate and the connection add to every route, for the OpenAPI document."""

from __future__ import annotations

from typing import Any

from app.auth.access import is_for_inference, is_public
from app.http.errors import is_v2
from app.routes.schemas import problems

_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "A key of `--api-key` or `--infer-key`, if there are any.",
}


def describe_gate(document: dict[str, Any]) -> None:
    document["components"]["securitySchemes"] = {"key": _SCHEME}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            statuses = [403, 503]
            if not is_public(method.upper(), path):
                statuses.append(401)
                operation["security"] = [{"key": []}, {}]
                if not is_for_inference(method.upper(), path):
                    operation["description"] = (
                        f"{operation.get('description', '')}\n\nNot for an infer-only key.".strip()
                    )
            if not is_v2(path):  # whose routes all have one error as their default
                ours = {str(status): response for status, response in problems(*statuses).items()}
                ours["431"] = ours["403"] | {"description": "`too_large`: the headers are too long"}
                if "requestBody" in operation:
                    ours["408"] = ours["403"] | {"description": "`bad_request`: the body came too slowly"}
                operation["responses"] = dict(sorted((ours | operation["responses"]).items()))
