"""The options of a conversion.

Each field of `Options` defines one option: its validation by pydantic, its form field in OpenAPI, and its flag.
`--help` reads these fields, so pydantic and NumPy are imported only when they are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from engine.errors import Code, GraphferryError, excerpt

DEFAULT_OPSET = 21
OPSETS = range(18, 24)
_SIGNATURE_EXAMPLE = '[{"name": "x", "dtype": "float32", "shape": ["batch", 4]}]'
_STATE_EXAMPLE = '{"past": "present"}'
_T = TypeVar("_T")
PROCESSING_FIELDS = {
    "tokenizer": "Hugging Face's `tokenizer.json`. The model then takes `text`.",
    "preprocessor": "Hugging Face's `preprocessor_config.json`, or `imagenet`. The model then takes `images`.",
    "labels": "One on each line, or a `config.json` with `id2label`. Replies then have `top`.",
}
"""The files of `/convert` that a model is stored with, besides its source and examples."""


def form_field(
    description: str, parse: Callable[[Any], Any] | None = None, *, default: Any = None, expected: str = "", **more: Any
) -> Any:
    """A dataclass field that is also a field of `/convert` and a flag.

    `parse` runs before pydantic checks the type, and `expected` completes the error "must be ...". `more` takes
    pydantic's constraints, and `schema`, which is added to the field's OpenAPI schema.
    """
    return field(default=default, metadata={"description": description, "parse": parse, "expected": expected, **more})


def _choice(default: str, **aliases: str) -> Callable[[str], str | None]:
    return lambda text: None if (value := aliases.get(text.lower(), text.lower())) == default else value


def _parse_method(text: str) -> str | None:
    if not text.isidentifier():
        raise _must_be("method", "the name of a method, such as forward", text)
    return None if text == "forward" else text


@dataclass(frozen=True)
class Declared:
    """One entry of `signature`. An axis of None is free and unnamed."""

    name: str | None = None
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None


def parse_signature(entries: Any) -> tuple[Declared, ...]:
    if isinstance(entries, dict) and entries.keys() <= {"name", "dtype", "shape"}:
        entries = [entries]
    if not isinstance(entries, list):
        raise _bad(f"must be a list, not {excerpt(entries)}")
    declared = tuple(_parse_entry(position, entry) for position, entry in enumerate(entries))
    names = [entry.name for entry in declared if entry.name]
    if len(set(names)) != len(names):
        raise _bad("gives two inputs the same name")
    return declared


def _parse_entry(position: int, entry: Any) -> Declared:
    from engine.tensors.dtypes import DTYPES, parse_dtype  # noqa: PLC0415
    from engine.tensors.json_in import MAX_RANK  # noqa: PLC0415

    if not isinstance(entry, dict):
        raise _bad(f"entry {position} must be an object, not {excerpt(entry)}")
    # A reply's `inputs` can be sent back as they are.
    if unknown := entry.keys() - {"name", "dtype", "shape", "kind", "optional", "role", "key"}:
        raise _bad(f"entry {position} has the unknown key {excerpt(min(unknown))}")
    name, dtype, shape = entry.get("name"), entry.get("dtype"), entry.get("shape")
    if name is not None and not _is_text(name):
        raise _bad(f"entry {position} needs text for a name, not {excerpt(name)}")
    if dtype is not None and parse_dtype(dtype) is None:
        raise _bad(f"entry {position} has the unknown dtype {excerpt(dtype)} (known: {', '.join(list(DTYPES)[:12])})")
    if shape is not None and not (isinstance(shape, list | tuple) and len(shape) <= MAX_RANK):
        raise _bad(f"entry {position} needs a list of at most {MAX_RANK} axes for a shape, not {excerpt(shape)}")
    axes = None if shape is None else tuple(_parse_axis(position, axis) for axis in shape)
    return Declared(name, parse_dtype(dtype), axes)


def _parse_axis(position: int, axis: Any) -> int | str | None:
    if isinstance(axis, str) and axis.isascii() and axis.removeprefix("-").isdigit() and len(axis) < 19:
        axis = int(axis)
    if isinstance(axis, float) and axis.is_integer():
        axis = int(axis)
    if axis is None or axis == -1:
        return None
    if (type(axis) is int and 0 <= axis < 2**62) or (isinstance(axis, str) and _is_text(axis)):
        return axis
    raise _bad(f"entry {position} has the axis {excerpt(axis)}, which is neither a size nor a name")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value) and value.isprintable()


def _bad(fault: str) -> GraphferryError:
    return GraphferryError(Code.BAD_REQUEST, f"'signature' {fault}. It looks like {_SIGNATURE_EXAMPLE}.")


def _parse_state(text: str) -> dict[str, str | int] | None:
    from engine.tensors.json_in import parse_json  # noqa: PLC0415

    pairs = parse_json(text, "'state'")
    if not isinstance(pairs, dict) or not all(
        _is_text(name) and (_is_text(output) or (type(output) is int and 0 <= output < 2**31))
        for name, output in pairs.items()
    ):
        raise _must_be("state", f"an object from input names to output names, such as {_STATE_EXAMPLE}", text)
    return dict(sorted(pairs.items())) or None


@dataclass(frozen=True)
class Options:
    """An option that has its default value is None or empty, so that spelling a default out does not change an id."""

    signature: tuple[Declared, ...] = form_field(
        f"The inputs by position, as JSON: `{_SIGNATURE_EXAMPLE}`.", parse_signature, default=()
    )
    opset: int | None = form_field(
        f"The ONNX opset to emit: {OPSETS[0]} to {OPSETS[-1]}. Without it, {DEFAULT_OPSET}, or an ONNX upload's own.",
        expected="a whole number such as 21", gt=0, lt=1000,
    )  # fmt: skip
    method: str | None = form_field("The method to serve, if not `forward`.", _parse_method)
    runtime: Literal["onnxruntime", "torch", "auto"] | None = form_field(
        "`auto` is ONNX Runtime where the model converts, else PyTorch. A conversion defaults to `onnxruntime`, "
        "and everything else to `auto`.",
        _choice("onnxruntime"),
    )
    precision: Literal["float32", "tf32", "float16", "bfloat16", "int8"] | None = form_field(
        "The model's own by default. Inputs and outputs keep their types. The reply has the measured error.",
        _choice("float32", fp32="float32", fp16="float16", half="float16", bf16="bfloat16"),
    )
    pooling: Literal["mean", "cls", "last", "model"] | None = form_field(
        "Makes it an embedding model, with normalised vectors. `model` is for one that pools by itself.", str.lower
    )
    max_tokens: int | None = form_field(
        "The longest text, if that is less than the model takes.", expected="a whole number such as 256", gt=2, lt=2**31
    )
    state: Mapping[str, str | int] | None = form_field(
        f"For sequences, each state input and the output that feeds it, as JSON: `{_STATE_EXAMPLE}`.", _parse_state
    )
    gradient: dict[str, Any] | None = None
    """Which inputs and outputs a gradient model differentiates. Only the gradient route sets it."""

    @property
    def may_fall_back(self) -> bool:
        """Whether PyTorch may run the model in place of an ONNX graph. It has no lower precision but tf32."""
        return self.runtime == "auto" and self.precision in (None, "tf32")

    def to_json(self) -> dict[str, Any]:
        """Leaves defaults out, so that adding an option does not change the ids of stored models."""
        signature = [{k: v for k, v in asdict(entry).items() if v is not None} for entry in self.signature]
        return {key: value for key, value in (vars(self) | {"signature": signature}).items() if value}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Options:
        return replace(cls(**stored), signature=parse_signature(stored.get("signature", [])))


def form_fields(model: Any) -> dict[str, dict[str, Any]]:
    """What `form_field` was given for each field of a dataclass, with its `type`, and its `choices` if it has any."""
    found, hints = {}, get_type_hints(model)
    for each in (each for each in fields(model) if each.metadata):
        kind = (get_args(hints[each.name]) or [hints[each.name]])[0]  # without `| None`
        choices = ("true", "false") if kind is bool else get_args(kind) if get_origin(kind) is Literal else ()
        found[each.name] = {**each.metadata, "type": kind, "choices": choices}
    return found


def validate(model: type[_T], form: Mapping[str, Any]) -> _T:
    """Builds the dataclass `model` from those of a form's values that are its fields."""
    from pydantic import TypeAdapter, ValidationError  # noqa: PLC0415

    given = {name: spec for name, spec in form_fields(model).items() if name in form}
    values = {name: spec["parse"](form[name]) if spec["parse"] else form[name] for name, spec in given.items()}
    try:
        return TypeAdapter(model).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        name, reason = str(first["loc"][0]), first["msg"].removeprefix("Input should be ").replace("'", "")
        raise _must_be(name, given[name]["expected"] or reason, form[name]) from None


def _must_be(name: str, expected: str, value: Any) -> GraphferryError:
    return GraphferryError(Code.BAD_REQUEST, f"{name!r} must be {expected}, not {excerpt(value)}.")
