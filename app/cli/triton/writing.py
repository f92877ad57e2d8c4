"""Writes converted versions as a model that Triton's ONNX Runtime back end loads."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.cli.errors import CommandError, Exit
from app.cli.files.outputs import CONFIG_MARK, Outputs
from app.cli.triton import pbtxt
from app.cli.triton.config import CONFIG_FILE, PORTABLE, Config, Version, free_dims, version_numbers
from app.cli.triton.onnx_ports import with_config_ports
from app.cli.triton.pbtxt import TextMessage, Word
from app.dataplane.codecs.oip_tensors import config_type
from engine.tensors.ports import TensorSpec, show_shape
from engine.tensors.triton_config import FREE, TensorConfig, TritonConfig, reshaped

_GRAPH = "model.onnx"


def ports_of(model: dict[str, Any]) -> tuple[list[TensorSpec], list[TensorSpec]]:
    return [*map(TensorSpec.from_json, model["inputs"])], [*map(TensorSpec.from_json, model["outputs"])]


def bind(version: Version, model: dict[str, Any]) -> TritonConfig | None:
    return version.config.bind(*ports_of(model), version.forward)


def write_version(
    outputs: Outputs, place: Path, version: Version, model: dict[str, Any], pieces: Iterable[bytes], *, is_zip: bool
) -> None:
    """A zip's weights go beside the graph, where ONNX Runtime looks for them."""
    config, shapes = _for_onnx(version, model)
    if is_zip:
        with tempfile.TemporaryFile() as bundle:
            bundle.writelines(pieces)
            with zipfile.ZipFile(bundle) as archive:
                pieces = [archive.read(_GRAPH)]
                for name in {*archive.namelist()} - {_GRAPH}:
                    with archive.open(name) as member, outputs.writing(place.with_name(Path(name).name)) as file:
                        shutil.copyfileobj(member, file)
    with outputs.writing(place) as file:
        file.writelines([with_config_ports(b"".join(pieces), config, shapes)] if config else pieces)


def write_config(outputs: Outputs, folder: Path, served: Sequence[tuple[Version, dict[str, Any]]]) -> None:
    """Also writes the label files."""
    source, numbers = served[0][0].config, [version.number for version, _ in served]
    if (found := source.served(version_numbers(folder))) != numbers:
        raise _unloadable(f"it would serve the versions {found}, and not {numbers}. Remove the others from {folder}")
    configs = [_for_onnx(version, model)[0] for version, model in served]
    texts = {"\n".join(_lines(source, config, model)) for config, (_, model) in zip(configs, served, strict=True)}
    if len(texts) > 1:
        raise _unloadable(f"the versions {numbers} differ in their inputs or outputs, and one config must fit them all")
    for tensor in source.outputs:
        if tensor.label_filename:
            with outputs.writing(folder / tensor.label_filename) as file:
                file.write("".join(f"{label}\n" for label in tensor.labels).encode())
    with outputs.writing(folder / CONFIG_FILE) as file:
        file.write(CONFIG_MARK + f"\n{texts.pop()}\n".encode())


def _for_onnx(version: Version, model: dict[str, Any]) -> tuple[TritonConfig | None, dict[str, tuple[int, ...]]]:
    """Triton's ONNX Runtime back end needs each output's shape in the config to equal the one that the file declares.

    Returns such a config, and the output shapes that have to be changed in the file.
    """
    if "sequence_batching" in version.config.text:
        raise _unloadable("its config has sequence_batching. `graphferry serve` takes the repository as it is")
    if not (config := bind(version, model)):
        return None, {}
    if both := {each.name for each in config.inputs} & {each.name for each in config.outputs}:
        raise _unloadable(f"{min(both)!r} names both an input and an output, which ONNX does not allow")
    ports, batch = {port.name: port for port in ports_of(model)[1]}, (FREE,) * (config.max_batch_size > 0)
    tensors, shapes = [], {}
    for tensor in config.outputs:
        port, wanted = ports[tensor.port], tensor.dims if tensor.reshape is None else tensor.reshape
        own = (FREE,) * len(batch + wanted) if port.shape is None else free_dims(port)
        if own[: len(batch)] != batch:
            raise _unloadable(f"output {tensor.name!r} has the shape {show_shape(own)}, with no free batch axis")
        dims = own[len(batch) :]
        if tensor.reshape is None and port.shape is not None:
            tensors.append(replace(tensor, dims=dims or (1,), reshape=None if dims else ()))
            continue
        dims = tuple(axis if size == FREE else size for size, axis in zip(wanted, dims, strict=True))
        if batch + dims != own or port.shape is None:
            shapes[tensor.name] = batch + dims
        reshape = None if tensor.reshape is None else dims
        tensors.append(replace(tensor, dims=reshaped(dims, wanted, tensor.dims, False), reshape=reshape))
    return replace(config, outputs=tuple(tensors)), shapes


def _lines(source: Config, config: TritonConfig | None, model: dict[str, Any]) -> Iterator[str]:
    """Writes no `name`, so the folder may be renamed. If `config` is None, Triton reads the tensors from the file."""
    text = TextMessage().add("platform", "onnxruntime_onnx")
    text.add("max_batch_size", config.max_batch_size if config else source.max_batch_size)
    if config:
        optional = {entry.text("name") for entry in source.text.messages("input") if entry.flag("optional")}
        inputs, outputs = ({port.name: port for port in ports} for ports in ports_of(model))
        for tensor in config.inputs:
            entry = _entry(tensor, inputs[tensor.port], config)
            text.add("input", entry.add("optional", Word("true")) if tensor.name in optional else entry)
        text.add("output", *(_entry(tensor, outputs[tensor.port], config) for tensor in config.outputs))
    for name in PORTABLE:
        text.add(name, *source.text.fields.get(name, ()))
    return pbtxt.lines(text)


def _entry(tensor: TensorConfig, port: TensorSpec, config: TritonConfig) -> TextMessage:
    entry = (
        TextMessage().add("name", tensor.name).add("data_type", Word(config_type(port.dtype))).add("dims", *tensor.dims)
    )
    if tensor.reshape or (tensor.reshape == () and config.max_batch_size):  # a scalar has dims [1] and no reshape
        entry.add("reshape", TextMessage().add("shape", *tensor.reshape))
    if tensor.format != TensorConfig.format:
        entry.add("format", Word(tensor.format))
    if tensor.allow_ragged_batch:
        entry.add("allow_ragged_batch", Word("true"))
    return entry.add("label_filename", tensor.label_filename) if tensor.label_filename else entry


def _unloadable(fault: str) -> CommandError:
    return CommandError(Exit.MODEL, "invalid_model", f"The result cannot be written for Triton: {fault}.")
