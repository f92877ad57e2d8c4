"""Real sentences and photographs, from installed packages, so that no data set is downloaded."""

from __future__ import annotations

import random
import re
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics

_PHOTOS = {
    "scikit-image": ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"),
    "scikit-learn": ("china.jpg", "flower.jpg"),
    "matplotlib": ("grace_hopper.jpg",),
}


def sentences(count: int) -> list[str]:
    """A seeded draw from the prose of Python's language reference, which comes with Python."""
    paragraphs = (each for text in topics.values() for each in text.split("\n\n") if each[:1].isalpha())
    found = (each for paragraph in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split())))
    return random.Random(0).sample(sorted({each for each in found if each.endswith(".")}), count)


def photos() -> list[Path]:
    """The colour photographs among three packages' sample files."""
    return [
        Path(str(file.locate()))
        for package, names in _PHOTOS.items()
        for file in metadata.files(package) or ()
        if file.name in names
    ]
