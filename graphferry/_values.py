"""The user's values: tensors of any library, images, and the nested arguments that hold them."""

from __future__ import annotations

import base64
import copy
import dataclasses
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from graphferry.errors import bad_request, invalid_input

Array = npt.NDArray[Any]
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_TIFF_MODES = ("CMYK", "I", "F", "I;16L")
"""Pillow's conversion to RGB would clip their values, or ignore their colour profile."""


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: no instance can exist unless the user has imported the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor")


def numpy_dtype(name: str) -> np.dtype[Any]:
    """From the API's name for it."""
    if name == "string":
        return np.dtype(object)
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # noqa: PLC0415

    name = {"float8e8m0": "float8e8m0fnu", "float4e2m1": "float4e2m1fn"}.get(name, name)
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name.replace("e", "_e", 1)))
    return dtype


def to_array(value: Any) -> Array:
    """Raises ValueError for a ragged list."""
    if is_a(value, "torch", "Tensor"):
        if str(value.dtype) == "torch.bfloat16":
            return np.asarray(value.float().numpy(force=True)).astype(numpy_dtype("bfloat16"))
        return np.asarray(value.numpy(force=True))
    if isinstance(value, list | tuple) and any(map(is_tensor, value[:1])):
        return np.asarray([to_array(item) for item in value])
    return np.asarray(value)


def to_json(value: Any) -> Any:
    """For `json.dumps`, as its `default`."""
    if not hasattr(value, "__array__"):
        raise invalid_input(f"A {type(value).__name__} cannot be an input. Give arrays, tensors, numbers or text.")
    array = to_array(value)
    if array.dtype.kind == "c":
        raise invalid_input("A complex array cannot be an input. Give its real and imaginary parts.")
    array = np.char.decode(array) if array.dtype.kind == "S" else array
    return array.tolist() if array.size else {"shape": array.shape, "data": []}


def children(value: Any) -> Iterator[tuple[Any, Any]] | None:
    """The items of a container, by key, field name or position. A list of numbers or text is one value."""
    if isinstance(value, Mapping):
        return iter(value.items())
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float | str) for item in value):
        return enumerate(value)
    return None


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Depth first, and named as the server names inputs: `batch.ids`, `pair.0`."""
    if (items := children(value)) is None:
        yield name, value
    for key, item in items or ():
        yield from leaves(item, f"{name}.{key}" if name else str(key))


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested containers with each tensor changed, in the order of `leaves`."""
    if (items := children(value)) is None:
        return change(value) if is_tensor(value) else value
    changed = {key: map_tensors(change, item) for key, item in items}
    if isinstance(value, list | tuple):
        return type(value)(*changed.values()) if hasattr(value, "_fields") else type(value)(changed.values())
    if not isinstance(value, Mapping):
        return dataclasses.replace(value, **changed)
    copied = copy.copy(value) if isinstance(value, MutableMapping) else {}
    for key, item in changed.items():
        copied[key] = item
    return copied


def file_content(source: str | os.PathLike[str] | bytes) -> bytes:
    try:
        return source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    except OSError as error:
        raise bad_request(f"{source!s:.200} cannot be read: {error.strerror}.") from None


def encode_image(image: Any) -> str:
    """A path, a file's bytes, an open file, a PIL image or a data URL, as base64."""
    if isinstance(image, str) and image.startswith("data:"):
        return image
    if is_a(image, "PIL.Image", "Image"):
        file = io.BytesIO()
        if image.mode in _TIFF_MODES:
            image.save(file, "TIFF", compression="raw", exif=image.getexif())
        else:
            lossless = image if image.mode in _PNG_MODES else image.convert("RGB")
            lossless.save(file, "PNG", compress_level=1, exif=image.getexif())
        image = file.getvalue()
    elif hasattr(image, "read"):
        image = image.read()
    if not isinstance(image, str | os.PathLike | bytes):
        raise invalid_input(
            f"An image is a path, a file's bytes or a PIL image, not a {type(image).__name__}. "
            "For an array of pixels, use PIL.Image.fromarray."
        )
    return base64.b64encode(file_content(image)).decode()
