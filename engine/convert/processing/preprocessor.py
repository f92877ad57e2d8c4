"""Reads a preprocessor_config.json as transformers does, and fits it to the model's input."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from engine.convert.processing.trial import Trial, Values, json_object, misfit, refused
from engine.errors import GraphferryError, excerpt
from engine.processing.plan import ImagePlan
from engine.tensors.dtypes import Array, is_float
from engine.tensors.json_in import decode_text
from engine.tensors.ports import show_shape

_BILINEAR, _BICUBIC = 2, 3
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_IMAGENET = ImagePlan(shortest_edge=256, crop=(224, 224), rounds_crop=True, scale=1 / 255, mean=_MEAN, std=_STD)
"""torchvision's Resize(256), CenterCrop(224), ToTensor and Normalize."""
_DEFAULTS = {
    "do_resize": True, "size": 224, "default_to_square": True, "resample": _BICUBIC, "do_center_crop": False,
    "crop_size": 224, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, "image_mean": 0.5,
    "image_std": 0.5,
}  # fmt: skip
_CROPPING = {"default_to_square": False, "do_center_crop": True}
_CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
CLASSES: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CROPPING | _CLIP_COLOURS,
    "Blip": {"size": 384, **_CLIP_COLOURS},
    "ChineseCLIP": _CROPPING | _CLIP_COLOURS,
    "CLIP": _CROPPING | _CLIP_COLOURS,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 224 / 256},
    "DeiT": {"size": 256, "do_center_crop": True},
    "MobileNetV1": {"size": 256, "resample": _BILINEAR, **_CROPPING},
    "MobileNetV2": {"size": 256, "resample": _BILINEAR, **_CROPPING},
    "Pvt": {"image_mean": list(_MEAN), "image_std": list(_STD)},
    "Siglip": {"size": [224, 224], "default_to_square": False},
    "ViT": {"resample": _BILINEAR},
}
"""The classes of transformers that are implemented, with their own defaults."""
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
_NO_EFFECT = (*_TYPE_KEYS, "processor_class", "_processor_class", "_valid_processor_keys", "do_convert_rgb")
"""Images are always converted to RGB, as transformers' pipelines do."""
_SWITCH = re.compile(r"do_\w+|reduce_labels|use_square_size")
_CONVNEXT_WARPS_FROM = 384
_MAX_SIDE = 8192


def read_preprocessor(content: bytes) -> ImagePlan:
    if decode_text(content[:64], "replace").strip().lower() == "imagenet":
        return _IMAGENET
    given = json_object("preprocessor", content, "a preprocessor_config.json file, or the preset imagenet")
    given = {key: value for key, value in given.items() if value is not None}
    config = _with_defaults(given)
    plan = ImagePlan(
        resample=_checked(config, "resample", type(config["resample"]) is int and 0 <= config["resample"] < 6)
    )
    if _switch(config, "do_resize"):
        plan = _with_resize(plan, config)
    if _switch(config, "do_center_crop"):
        plan = replace(plan, crop=_size(config, "crop_size"))
    if _switch(config, "do_rescale"):
        plan = replace(plan, scale=_checked(config, "rescale_factor", _is_number(config["rescale_factor"])))
    if _switch(config, "do_normalize"):
        plan = replace(plan, mean=_by_channel(config, "image_mean"), std=_by_channel(config, "image_std"))
        _checked(config, "image_std", 0 not in plan.std)
    return plan


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """A file that names no class, as the first ViT models' do, is read as ViT's."""
    key = next((key for key in _TYPE_KEYS if key in given), None)
    name = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", str(given[key])) if key else "ViT"
    if name not in CLASSES:
        raise refused(
            "preprocessor",
            f"has the {key} {excerpt(given[str(key)])}, which is not implemented. Those of {', '.join(CLASSES)} are.",
        )
    defaults = _DEFAULTS | CLASSES[name]
    others = [
        each
        for each, value in given.items()
        if each not in (*defaults, *_NO_EFFECT)
        and not (value is False and _SWITCH.fullmatch(each))
        and (each, value) != ("data_format", "channels_first")
    ]
    if others:
        names = ", ".join(map(excerpt, others[:8]))
        raise refused("preprocessor", f"has settings that are not implemented for {name}: {names}. Remove them.")
    if not given.keys() - _NO_EFFECT and not key:
        raise refused("preprocessor", "has no settings. Send the model's preprocessor_config.json.")
    if not key and "crop_size" in given and "do_center_crop" not in given:
        raise refused("preprocessor", "has 'crop_size', but does not say whether to crop. Add 'do_center_crop'.")
    return defaults | given


def _with_resize(plan: ImagePlan, config: dict[str, Any]) -> ImagePlan:
    size = config["size"]
    if type(size) is int and not _switch(config, "default_to_square"):
        size = {"shortest_edge": size}
    edge = size.get("shortest_edge") if isinstance(size, dict) and len(_present(size)) == 1 else None
    if edge is None:
        _checked(config, "size", "crop_pct" not in config)
        return replace(plan, resize=_size(config, "size"))
    _checked(config, "size", _is_side(edge))
    if "crop_pct" not in config:
        return replace(plan, shortest_edge=edge)
    _checked(config, "do_center_crop", not config["do_center_crop"])
    if edge >= _CONVNEXT_WARPS_FROM:
        return replace(plan, resize=(edge, edge))
    share = _checked(config, "crop_pct", _is_number(config["crop_pct"]) and 0.1 <= config["crop_pct"] <= 1)
    return replace(plan, shortest_edge=int(edge / share), crop=(edge, edge))


def _size(config: dict[str, Any], key: str) -> tuple[int, int]:
    sides = config[key]
    if isinstance(sides, dict):
        if others := _present(sides).keys() - {"height", "width", *(["shortest_edge"] if key == "size" else [])}:
            raise refused("preprocessor", f"has {excerpt(min(others))} in {key!r}, which is not implemented.")
        sides = [sides.get("height"), sides.get("width")] if len(_present(sides)) == 2 else []
    sides = sides if isinstance(sides, list) else [sides, sides]
    _checked(config, key, len(sides) == 2 and all(map(_is_side, sides)))
    return sides[0], sides[1]


def _by_channel(config: dict[str, Any], key: str) -> tuple[float, ...]:
    values = config[key] if isinstance(config[key], list) else [config[key]]
    _checked(config, key, len(values) in (1, 3) and all(map(_is_number, values)))
    return tuple(values)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _switch(config: dict[str, Any], key: str) -> bool:
    return bool(_checked(config, key, isinstance(config[key], bool)))


def _is_side(value: Any) -> bool:
    return type(value) is int and 0 < value <= _MAX_SIDE


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value)


def _checked(config: dict[str, Any], key: str, is_valid: bool) -> Any:
    if not is_valid:
        raise refused("preprocessor", f"has {key!r}: {config[key]!r:.80}, a value that is not implemented. Correct it.")
    return config[key]


def sample_pixels(plan: ImagePlan) -> Array:
    """What the plan makes of a picture of noise that is wider than it is high."""
    from PIL import Image  # noqa: PLC0415 - few conversions need it

    from engine.processing.images import prepare  # noqa: PLC0415

    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    return prepare(Image.fromarray(noise), plan, "A sample image", 2 * _MAX_SIDE**2 // 10**6)


def fit_preprocessor(plan: ImagePlan, trial: Trial) -> tuple[ImagePlan, Values]:
    """Completes the plan with the model's input and layout. Also gives the model's outputs for a sample."""
    needed = [spec for spec in trial.inputs if not spec.optional] or trial.inputs
    shape = (None,) * 4 if not needed or needed[0].shape is None else needed[0].shape
    if len(needed) != 1 or needed[0].kind != "tensor" or len(shape) != 4:
        fault = (
            f"gives one input, [batch, channels, height, width] or channels last, but the model takes {trial.takes}."
        )
        raise misfit("preprocessor", fault)
    spec = needed[0]
    if not is_float(spec.dtype) and (plan.scale, plan.mean, plan.std) != (1, (0,), (1,)):
        fault = f"gives fractions, but the model takes {spec}. Set do_rescale and do_normalize to false."
        raise misfit("preprocessor", fault)
    failures = []
    # The model's layers decide between the layouts, since its description may leave those axes free.
    for channels, is_last in ((3, False), (3, True), (1, False), (1, True)):
        fitted = replace(plan, input=spec.name, channels=channels, channels_last=is_last)
        fixed = shape[3 if is_last else 1]
        if max(len(plan.mean), len(plan.std)) > channels or (isinstance(fixed, int) and fixed != channels):
            continue
        try:
            return fitted, trial.run(fitted.feed(trial.inputs, sample_pixels(fitted)))
        except GraphferryError as error:
            failures.append(error.detail)
    gives = show_shape([1, 3, *(plan.size or ("height", "width"))])
    cause = failures[0] if failures else "Its channels differ."
    fault = f"gives images as {gives}, which do not fit the model's input {spec}. {cause} Send the model's own."
    raise misfit("preprocessor", fault)
