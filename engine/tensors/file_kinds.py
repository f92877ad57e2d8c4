"""Names the files that people send in place of a tensor or an image."""

from __future__ import annotations

import re

from engine.tensors.ports import invalid_input

_IMAGES = {
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x89PNG": "a PNG image",
    rb"GIF8[79]a": "a GIF image",
    rb"RIFF.{4}WEBP": "a WebP image",
    rb"BM.{4}\0{4}": "a BMP image",
    rb"II\*\0|MM\0\*": "a TIFF image",
    rb".{4}ftypavi[fs]": "an AVIF image",
    rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)": "a HEIC image",
    rb"\xff\x0a|.{4}JXL ": "a JPEG XL image",
}
_OTHERS = {
    rb"%PDF": "a PDF document",
    rb"RIFF.{4}WAVE|ID3[\x02-\x04]|fLaC|OggS": "a sound file",
    rb".{4}ftyp(iso|mp4|qt )": "a video",
    rb"PAR1": "a Parquet file",
    rb"(\s*<\?xml[^>]*>)?\s*<svg": "an SVG drawing",
}
_MAGIC = re.compile(b"|".join(b"(?:%b)" % magic for magic in _IMAGES | _OTHERS), re.DOTALL)
SEND_AN_IMAGE = (
    "To run a model on images, convert it with a 'preprocessor', and send them to /infer as multipart 'image' files, "
    "or as base64 in 'images'."
)
SEND_TEXT = "To run a model on text, convert it with a 'tokenizer', and send /infer the field 'text'."


def file_kind(content: bytes) -> str | None:
    """Such as "a JPEG image"."""
    if not _MAGIC.match(head := content[:256]):
        return None
    return next(kind for magic, kind in (_IMAGES | _OTHERS).items() if re.match(magic, head, re.DOTALL))


def is_image(content: bytes) -> bool:
    return file_kind(content) in _IMAGES.values()


def refuse_media(content: bytes, what: str) -> None:
    """Raises if the content, which should hold tensors, is an image, a sound or a document."""
    if kind := file_kind(content):
        remedy = SEND_AN_IMAGE if is_image(content) else "Send its numbers as JSON, .npy, .npz or CSV."
        raise invalid_input(f"{what} is {kind}, and not a tensor. {remedy}")
