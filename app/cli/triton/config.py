"""Reads a config.pbtxt, and matches its inputs and outputs to a model's as Triton does."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from app.cli.triton import pbtxt
from app.cli.triton.forward import Forward
from app.cli.triton.pbtxt import TextMessage
from app.cli.triton.sequence_batching import HiddenInput, hidden_inputs, unsupported_settings
from app.dataplane.codecs.oip_tensors import DATATYPES, config_type, is_expressible
from engine.errors import Code, GraphferryError, excerpt
from engine.tensors.json_in import decode_text
from engine.tensors.ports import TensorSpec
from engine.tensors.triton_config import FREE, TensorConfig, TritonConfig

CONFIG_FILE = "config.pbtxt"
PORTABLE = ("version_policy", "dynamic_batching", "instance_group", "response_cache", "metric_tags", "model_metrics")
"""Settings that mean the same under any back end."""
_ACCEPTED = (
    *PORTABLE, "name", "platform", "backend", "runtime", "max_batch_size", "input", "output", "default_model_filename",
    "optimization", "parameters", "model_warmup", "model_transaction_policy", "sequence_batching",
)  # fmt: skip
_TENSOR_FLAGS = ("is_shape_tensor", "is_non_linear_format_io")
_TENSOR_ACCEPTED = (
    *_TENSOR_FLAGS, "name", "data_type", "dims", "reshape", "format", "optional", "allow_ragged_batch", "label_filename"
)  # fmt: skip
_DATA_TYPES = {config_type(dtype): dtype for dtype in DATATYPES}
_VERSION = re.compile("0|[1-9][0-9]*")
"""Triton ignores a folder whose name has leading zeros."""
_AUTO_MAX_BATCH_SIZE = 4
"""What Triton gives an ONNX model whose config it completes."""


@dataclass(frozen=True)
class Config:
    text: TextMessage = field(default_factory=TextMessage)
    max_batch_size: int = 0
    inputs: tuple[TensorConfig, ...] = ()
    outputs: tuple[TensorConfig, ...] = ()
    """Neither inputs nor outputs have their `port` set. `bind` does that."""
    dtypes: dict[tuple[str, str], str] = field(default_factory=dict)
    """By "input" or "output", and name."""
    hidden: tuple[HiddenInput, ...] = ()

    def unsupported(self) -> list[str]:
        """The settings that cannot be ignored, because they change answers or are unknown."""
        text = self.text
        found = [name for name in text.fields if name in text and name not in _ACCEPTED]
        found += unsupported_settings(text.message("sequence_batching"))
        if text.message("model_transaction_policy").flag("decoupled"):
            found.append("model_transaction_policy.decoupled")
        if text.text("runtime") and not text.text("runtime").startswith("libtriton_"):
            found.append("runtime")
        for side in ("input", "output"):
            for entry in text.messages(side):
                found += [f"{side}.{name}" for name in entry.fields if name not in _TENSOR_ACCEPTED]
                found += [f"{side}.{name}" for name in _TENSOR_FLAGS if entry.flag(name)]
        return list(dict.fromkeys(found))

    def served(self, versions: Sequence[int]) -> list[int]:
        """Those of the ascending `versions` that the version_policy serves. Without one, that is the latest."""
        if "version_policy" not in self.text:
            return list(versions[-1:])
        policy = self.text.message("version_policy")
        known = {"latest": {"num_versions"}, "specific": {"versions"}, "all": set()}
        if len(policy.fields) > 1 or any(
            k not in known or {*policy.message(k).fields} - known[k] for k in policy.fields
        ):
            raise ValueError("version_policy takes one of latest { num_versions }, specific { versions } and all {}")
        if "specific" in policy:
            return [version for version in versions if version in policy.message("specific").numbers("versions")]
        if "latest" in policy:
            return list(versions[max(0, len(versions) - policy.message("latest").number("num_versions")) :])
        return list(versions)

    def signature(self, forward: Forward) -> list[dict[str, Any]]:
        """The `signature` option with which to convert a PyTorch file."""
        entries = []
        for tensor in self._bound_inputs(forward):
            axes = tensor.dims if tensor.reshape is None else tensor.reshape
            shape = [FREE] if tensor.allow_ragged_batch else ["batch"] * (self.max_batch_size > 0) + [*axes]
            entries.append({"name": tensor.port, "dtype": self.dtypes.get(("input", tensor.name)), "shape": shape})
        return entries

    def state(self, forward: Forward | None) -> dict[str, str | int]:
        """The `state` option with which to convert its file. A PyTorch model's outputs may go by NAME__INDEX."""
        ports = {each.name: each.port for each in self._bound_inputs(forward)} if forward else {}
        return {
            ports.get(name := each.supplied.port, name): int(at[0]) if forward and (at := _index(output)) else output
            for each in self.hidden
            if (output := each.output)
        }

    def _bound_inputs(self, forward: Forward) -> list[TensorConfig]:
        """Triton matches inputs to `forward` by its arguments' names, else by NAME__INDEX, else in order."""
        arguments, names = list(forward.arguments), [each.name for each in self.inputs]
        tensors = [*self.inputs, *(TensorConfig(each.supplied.port, "", each.dims) for each in self.hidden)]
        if [*forward.arguments.values()] == ["Dict"]:
            return [replace(each, port=f"{arguments[0]}.{each.name}") for each in tensors]
        places = [*map(arguments.index, names)] if {*names} <= {*arguments} else _positions(names)
        for name in (each.supplied.port for each in self.hidden):
            if not (index := _index(name)) and name not in arguments:
                raise ValueError(f"{excerpt(name)} is no argument of forward, and is not of the form NAME__INDEX")
            places.append(int(index[0]) if index else arguments.index(name))
        if sorted(places) != list(range(len(places))):
            raise ValueError(f"its inputs stand for the arguments {sorted(places)}, and must count from 0 with no gap")
        return [replace(tensor := tensors[places.index(n)], port=tensor.name) for n in range(len(places))]

    def bind(
        self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], forward: Forward | None
    ) -> TritonConfig | None:
        """Matches the config to a model, and completes it as Triton would. `forward` is None for an ONNX file."""
        outputs = [port.as_tensor() for port in outputs]
        takes_sequences = "sequence_batching" in self.text
        if not self.inputs and not self.outputs and (forward or not _is_describable(inputs, outputs)):
            if self.hidden:
                raise _mismatch("it has sequence_batching, and lists no inputs")
            return None
        if not takes_sequences and (state := [port.name for port in inputs if port.role == "state"]):
            raise _mismatch(
                f"the model keeps state between calls in {excerpt(state[0])}, which needs sequence_batching"
            )
        supplied = {each.supplied.port: each.supplied for each in self.hidden}
        if forward:
            given = self._bound_inputs(forward)
            if not {each.port for each in given} <= {port.name for port in inputs} and len(given) <= len(inputs):
                # --shape replaced the config's signature, so the inputs have other names. Match them by position.
                given = [replace(each, port=port.name) for each, port in zip(given, inputs, strict=False)]
            supplied |= {
                each.name: replace(supplied[each.name], port=each.port) for each in given if each.name in supplied
            }
            order, given = [each.name for each in self.inputs], [each for each in given if each.name not in supplied]
            bound = sorted(given, key=lambda each: order.index(each.name)), self._bound_outputs(outputs, forward)
        else:
            bound = [replace(t, port=t.name) for t in self.inputs], [replace(t, port=t.name) for t in self.outputs]
        size = self.max_batch_size or (0 if forward or takes_sequences else self._auto_max_batch_size(inputs, outputs))
        fed = {each.output for each in self.hidden}
        usual_inputs = [port for port in inputs if not port.optional and port.name not in supplied]
        usual_outputs = [port for port in outputs if is_expressible(port) and not port.role and port.name not in fed]
        config = TritonConfig(
            size,
            tuple(self._completed("input", bound[0], usual_inputs, inputs, size > 0)),
            tuple(self._completed("output", bound[1], usual_outputs, outputs, size > 0)),
            takes_sequences,
            tuple(supplied.values()),
        )
        config.check(inputs, outputs)
        return config

    def _bound_outputs(self, ports: Sequence[TensorSpec], forward: Forward) -> list[TensorConfig]:
        """A tuple's items are matched by NAME__INDEX, else in the config's order. A dict's are matched by key."""
        names, own = [each.name for each in self.outputs], [port.name for port in ports]
        keys = [name if name in own else f"{name}_out" for name in names]
        if forward.result in ("Dict", None) and {*keys} <= {*own}:
            return [replace(each, port=key) for each, key in zip(self.outputs, keys, strict=True)]
        if forward.result == "Dict" and len(own) > 1 and not all(map(_index, names)):
            raise _mismatch(
                f"its outputs are not the keys of the model's result, which are {', '.join(map(repr, own))}"
            )
        places = _positions(names)
        if max(places, default=0) >= len(ports):
            raise _mismatch(f"it asks for output {max(places)}, counted from 0, and the model has {len(ports)}")
        return [replace(each, port=own[place]) for each, place in zip(self.outputs, places, strict=True)]

    def _auto_max_batch_size(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        ports = [*(port for port in inputs if not port.optional), *outputs]
        if (self.inputs and self.outputs) or not all(p.shape and not isinstance(p.shape[0], int) for p in ports):
            return 0
        ranks = {port.name: len(port.shape or ()) for port in ports}
        given = [(t.name, t.dims if t.reshape is None else t.reshape) for t in (*self.inputs, *self.outputs) if t.dims]
        return _AUTO_MAX_BATCH_SIZE if all(len(dims) + 1 == ranks.get(name) for name, dims in given) else 0

    def _completed(
        self,
        side: str,
        given: Sequence[TensorConfig],
        usual: Sequence[TensorSpec],
        ports: Sequence[TensorSpec],
        batches: bool,
    ) -> Iterator[TensorConfig]:
        """Fills in what the config leaves out. If it lists no tensors on this side, those of `usual` are taken."""
        by_name = {port.name: port for port in ports}
        for tensor in given or [TensorConfig(port.name, port.name, ()) for port in usual]:
            port, dtype = by_name.get(tensor.port), self.dtypes.get((side, tensor.name))
            if port and dtype not in (None, port.dtype):
                raise _mismatch(
                    f"the data_type of {side} {excerpt(tensor.name)} is {dtype}, and the model's {port.dtype}"
                )
            if not port or port.shape is None:
                yield tensor
            elif not tensor.dims:
                dims = free_dims(port)[batches:]
                yield replace(tensor, dims=dims or (1,), reshape=None if dims else ())
            else:
                yield replace(tensor, reshape=()) if not port.shape and tensor.reshape is None else tensor


@dataclass(frozen=True)
class Version:
    folder: Path
    """The model's folder, which holds the config."""
    config: Config
    number: int
    is_served: bool
    forward: Forward | None = None
    """None for an ONNX file."""


def version_numbers(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.iterdir() if _VERSION.fullmatch(path.name) and path.is_dir())


def read_config(folder: Path) -> Config:
    """Raises ValueError or OSError."""
    if not (folder / CONFIG_FILE).is_file():
        return Config()
    text = pbtxt.parse(decode_text((folder / CONFIG_FILE).read_bytes(), "replace"))
    dtypes = {}
    for side in ("input", "output"):
        for entry in text.messages(side):
            if (data_type := entry.text("data_type")) in _DATA_TYPES:
                dtypes[side, entry.text("name")] = _DATA_TYPES[data_type]
            elif data_type not in ("", "TYPE_INVALID"):
                raise ValueError(f"the data_type {excerpt(data_type)} is unknown")
    inputs, outputs = (tuple(_tensor(entry, folder) for entry in text.messages(side)) for side in ("input", "output"))
    hidden = tuple(hidden_inputs(text.message("sequence_batching")))
    dtypes |= {
        ("input", each.supplied.port): _DATA_TYPES[each.data_type] for each in hidden if each.data_type in _DATA_TYPES
    }
    return Config(text, text.number("max_batch_size"), inputs, outputs, dtypes, hidden)


def free_dims(port: TensorSpec) -> tuple[int, ...]:
    return tuple(axis if isinstance(axis, int) else FREE for axis in port.shape or ())


def _tensor(entry: TextMessage, folder: Path) -> TensorConfig:
    if not (name := entry.text("name")):
        raise ValueError("an input or output has no name")
    reshape = entry.message("reshape").numbers("shape") if "reshape" in entry else None
    tensor = TensorConfig(name, "", entry.numbers("dims"), reshape, entry.flag("allow_ragged_batch"))
    file = entry.text("label_filename")
    labels = _labels(folder, file) if file else ()
    return replace(tensor, format=entry.text("format") or tensor.format, label_filename=file, labels=labels)


def _labels(folder: Path, name: str) -> tuple[str, ...]:
    """Only a line feed ends a label, as in Triton."""
    if {"..", "/"} & {*Path(name).parts} or not (folder / name).is_file():
        raise ValueError(f"its label_filename {excerpt(name)} is not a file in the model's folder")
    try:
        return tuple((folder / name).read_bytes().decode().removesuffix("\n").split("\n"))
    except UnicodeDecodeError:
        raise ValueError(f"its label_filename {excerpt(name)} is not UTF-8") from None


def _index(name: str) -> re.Match[str] | None:
    return re.fullmatch("[0-9]{1,9}", name.partition("__")[2])


def _positions(names: Sequence[str]) -> list[int]:
    """Each name's position: its index if all names have the form NAME__INDEX, else its place in the list."""
    indices = [int(found[0]) for found in map(_index, names) if found]
    return indices if len(indices) == len(names) else list(range(len(names)))


def _is_describable(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
    return all(is_expressible(port) and port.shape is not None for port in (*inputs, *outputs))


def _mismatch(fault: str) -> GraphferryError:
    return GraphferryError(Code.INVALID_MODEL, f"Its {CONFIG_FILE} cannot be honoured: {fault}.")
