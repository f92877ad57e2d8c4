"""`graphferry convert --strict`: only a model whose verification has passed is written or named."""

from __future__ import annotations

from typing import Any

from app.cli.errors import CommandError, Exit


def is_unfinished(model: dict[str, Any]) -> bool:
    return bool(model["verification"].get("unfinished"))


def check_passed(model: dict[str, Any]) -> None:
    verification = model["verification"]
    if (status := verification["status"]) == "passed":
        return
    if status == "withdrawn":
        raise CommandError(Exit.MODEL, "model_withdrawn", verification["detail"])
    if model["runtime"] == "torch":
        remedy = "Convert its file with --runtime onnxruntime, or leave --strict out."
    elif is_unfinished(model):
        remedy = "Convert its file again. If time ran out, use a smaller example or a higher --convert-timeout."
    else:
        remedy = "To accept the model as it is, leave --strict out."
    causes = [verification.get("detail"), *(w["detail"] for w in model["warnings"] if w["code"] == "training_mode")]
    detail = " ".join(filter(None, [f"--strict needs the verification to pass, and it is {status}.", *causes, remedy]))
    raise CommandError(Exit.MODEL, "not_verified", detail, id=model["id"], verification=verification)
