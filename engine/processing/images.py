"""Decodes an image file and prepares its pixels for a model. Only sandboxed processes import this."""

from __future__ import annotations

import io
import struct
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from engine.errors import Code, GraphferryError, summarise
from engine.processing.plan import ImagePlan
from engine.tensors.dtypes import Array
from engine.tensors.file_kinds import file_kind
from engine.tensors.ports import invalid_input

Image.MAX_IMAGE_PIXELS = None  # `_check_pixels` has the limit
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # fmt: skip
"""By EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on a camera's odd ones."""


def decode(content: bytes, what: str, max_megapixels: int) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        _check_pixels(image.size, f"{what} has", max_megapixels)
        image.load()
        turn = _turn(image)
        rgb = _to_rgb(image, what)
    except (GraphferryError, MemoryError):
        raise
    except UnidentifiedImageError:
        kind = file_kind(content) or "not an image"
        raise invalid_input(
            f"{what} cannot be read: it is {kind if content else 'empty'}. "
            "Send a whole JPEG, PNG, WebP, GIF, BMP or TIFF file."
        ) from None
    except Exception as error:  # each decoder has its own
        raise invalid_input(f"{what} is damaged: {summarise(error, 200)}. Send the whole file.") from None
    return rgb if turn is None else rgb.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(SyntaxError, ValueError, struct.error):  # viewers also ignore EXIF that cannot be read
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_rgb(image: Image.Image, what: str) -> Image.Image:
    """An RGB image's colour profile is not applied, since the libraries that models are trained with do not."""
    if image.mode in ("I", "F"):
        raise invalid_input(f"{what} has signed or 32-bit values, with no known white. Save it with 8 or 16 bits.")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        values = np.asarray(image)
        values = np.where(values == image.info.get("transparency", -1), 65535, values)
        image = Image.fromarray((values / np.float32(257)).round().astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # the profile is damaged, or is not one for CMYK
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def prepare(image: Image.Image, plan: ImagePlan, what: str, max_megapixels: int) -> Array:
    """The pixels as float32, in the model's layout."""
    if plan.channels == 1:
        image = image.convert("L")
    if size := _resized(image.size, plan):
        _check_pixels(size, f"{what} would be resized to", max_megapixels)
        image = image.resize(size, plan.resample)
    if plan.crop:
        height, width = plan.crop
        margins = (image.width - width, image.height - height)
        left, top = (round(margin / 2) if plan.rounds_crop else margin // 2 for margin in margins)
        image = image.crop((left, top, left + width, top + height))  # black where the image is smaller
    pixels = np.array([np.asarray(band) for band in image.split()], np.float32)
    mean, std = (np.array(values).reshape(-1, 1, 1) for values in (plan.mean, plan.std))
    pixels *= (plan.scale / std).astype(np.float32)
    pixels -= (mean / std).astype(np.float32)
    return np.ascontiguousarray(pixels.transpose(1, 2, 0)) if plan.channels_last else pixels


def _resized(size: tuple[int, int], plan: ImagePlan) -> tuple[int, int] | None:
    """As Pillow has sizes: the width, then the height."""
    if edge := plan.shortest_edge:
        longer = int(edge * max(size) / min(size))
        return (edge, longer) if size[0] <= size[1] else (longer, edge)
    return (plan.resize[1], plan.resize[0]) if plan.resize else None


def _check_pixels(size: tuple[int, int], subject: str, max_megapixels: int) -> None:
    if size[0] * size[1] > max_megapixels * 10**6:
        raise GraphferryError(
            Code.TOO_LARGE,
            f"{subject} {size[0]} x {size[1]} pixels, and the limit is {max_megapixels} million. "
            "Send a smaller one, or raise --max-megapixels.",
        )
