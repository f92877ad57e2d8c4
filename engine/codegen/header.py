"""Writes the header's text. No name or other text from the model goes into it, not even into a comment."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from engine.codegen.ir.expressions import Buffer, Role, type_name, variables
from engine.codegen.ir.indices import BATCH, ROW
from engine.codegen.ir.kernels import Kernel
from engine.codegen.ir.tensors import Rows
from engine.codegen.parameters import InferParameter, named_axes
from engine.codegen.plan import HeaderPlan
from engine.codegen.printing import Printer, indented, number
from engine.codegen.schedule import BatchPass

_SUPPORT = Path(__file__).with_name("support.hpp").read_text().strip().split("\n\n")[1:]
_DEFINED = re.compile(r"^(?:using|inline) [^=(\n]*?(\w+)(?: =|\()", re.MULTILINE)
_INCLUDES = ("cmath", "cstddef", "cstdint", "cstring", "limits", "type_traits")
_MAX_INLINE_SCRATCH = 64 << 10
"""Bytes of scratch memory inside a Model object. More goes on the heap, so that a Model fits on any thread's stack."""
_NUMBERS_IN_A_LINE = 8


def header_text(plan: HeaderPlan, namespace: str) -> str:
    writer = _Writer(plan)
    steps, model = "\n".join(writer.steps()), "\n".join(writer.model())
    detail = [*_support_for(f"{steps} {model} {writer.special_numbers()}"), *writer.weights(), steps]
    inner = "\n\n".join(["namespace detail {", *filter(None, detail), "}  // namespace detail", model])
    body = f"namespace {namespace} {{\n{inner}\n\n}}  // namespace {namespace}"
    # The guard hashes the content, so that two models in one namespace fail to compile, and neither is skipped.
    guard = f"GRAPHFERRY_{hashlib.sha256(body.encode()).hexdigest()[:16].upper()}"
    includes = "\n".join(f"#include <{name}>" for name in (*_INCLUDES, *["vector"] * writer.on_heap))
    opening = "\n".join(f"// {line}".rstrip() for line in writer.usage_comment(namespace))
    return f"{opening}\n\n#ifndef {guard}\n#define {guard}\n\n{includes}\n\n{body}\n\n#endif\n"


def _support_for(code: str) -> list[str]:
    """The paragraphs of support.hpp that `code` needs."""
    needed: list[str] = []
    words = _words(code)
    for paragraph in reversed(_SUPPORT):
        if words.intersection(_DEFINED.findall(paragraph)):
            needed.insert(0, paragraph)
            words |= _words(paragraph)
    return needed


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"//.*|std::\w+", "", code)))


class _Writer:
    def __init__(self, plan: HeaderPlan) -> None:
        self._passes, self._inputs, self._outputs = plan.passes, plan.inputs, plan.outputs
        self._is_free = any(each.rows for each in plan.inputs)
        self._is_repeated = not self._is_free and all(p.shape[:1] == (1,) for p in (*self._inputs, *self._outputs))
        """A model that is fixed at batch 1 is run once for each row."""
        kernels = dict.fromkeys(kernel for batch_pass in plan.passes for kernel in batch_pass.kernels)
        self._kernels = {kernel: f"step{at}" for at, kernel in enumerate(kernels)}
        self._has_checks = any(kernel.target is None for kernel in kernels)
        self._offsets, self._lengths = plan.memory.offsets, plan.memory.lengths
        if self._is_repeated:
            self._inputs, self._outputs = (
                [replace(p, rows=Rows(0)) for p in side] for side in (self._inputs, self._outputs)
            )
            self._passes = [BatchPass(True, list(self._kernels))]
        self._parameters = {each.buffer: each for each in (*self._inputs, *self._outputs)}
        self._weights = list(dict.fromkeys(plan.weights.values()))
        groups = ([p.buffer for p in self._inputs], [p.buffer for p in self._outputs], self._weights, self._offsets)
        self._names = {buffer: f"{buffer.role.value}{at}" for group in groups for at, buffer in enumerate(group)}
        self._names |= {buffer: self._names[first] for buffer, first in plan.weights.items()}
        self._scratch_bytes = plan.memory.size
        self.on_heap = self._scratch_bytes > _MAX_INLINE_SCRATCH

    def usage_comment(self, namespace: str) -> Iterator[str]:
        pointers = "".join(f", {self._names[buffer]}" for buffer in self._parameters)
        yield from ("A model as C++17, written by graphferry. It needs only the standard library.", "")
        yield from (f"    {namespace}::Model model;", f"    bool ok = model.infer(batch{pointers});", "")
        yield "The pointers are row-major, in the order of the model's signature. An output may overlap no other."
        for buffer, each in self._parameters.items():
            line = f"    {self._names[buffer]:9} {type_name(buffer.dtype):13} {_shape(each)}"
            fixed = f"  (free in the model, and fixed here as in its example: {named_axes(each.fixed)})"
            yield line + fixed * bool(each.fixed)
        if not self._is_free and not self._is_repeated:
            batches = " or ".join(map(str, self._batches()))
            yield f"The model has no free batch axis, so infer() gives false unless `batch` is {batches}."
        yield ""
        if self._has_checks:
            yield "infer() gives false for inputs that the model refuses, such as an index out of range."
            yield "The outputs then hold NaN, or their type's lowest value."
        yield "A call allocates nothing and never throws."
        if self._scratch_bytes:
            place = "allocates once, when it is made," if self.on_heap else "holds"
            yield f"A Model {place} {self._scratch_bytes} bytes of working memory: give each thread its own."
        yield "Compile with -O3, and -march=native where you can. -ffast-math changes what NaN and infinities give."

    def _batches(self) -> list[int]:
        """The accepted values of `batch`. If all tensors have n rows, 1 is not one: its caller has room for one row."""
        firsts = {each.shape[:1] for each in (*self._inputs, *self._outputs)}
        sizes = {size for each in self._inputs[:1] for size in each.shape[:1]}
        return sorted(sizes if sizes and len(firsts) == 1 else {1, *sizes})

    def special_numbers(self) -> str:
        arrays = (buffer.array for buffer in self._weights if buffer.array is not None and buffer.dtype.kind == "f")
        return "infinity not_a_number" if any(not np.isfinite(array).all() for array in arrays) else ""

    def weights(self) -> Iterator[str]:
        for buffer in self._weights:
            assert buffer.array is not None
            texts = [number(value, buffer.dtype) for value in buffer.array.flat]
            lines = (", ".join(texts[at : at + _NUMBERS_IN_A_LINE]) for at in range(0, len(texts), _NUMBERS_IN_A_LINE))
            head = f"alignas(32) inline constexpr {type_name(buffer.dtype)} {self._names[buffer]}[{buffer.size}]"
            spare = ", and zeros for the last vector to read" * (buffer.size > buffer.array.size)
            yield f"// {list(buffer.array.shape)}{spare}\n{head} = {{\n    " + ",\n    ".join(lines) + "\n};"

    def steps(self) -> Iterator[str]:
        for at, (kernel, name) in enumerate(self._kernels.items()):
            pointers = [
                f"{'const ' * (buffer is not kernel.target)}{type_name(buffer.dtype)}* __restrict {self._names[buffer]}"
                for buffer in _pointers(kernel)
            ]
            parameters = ", ".join([*(f"Index {size}" for size in _sizes(kernel)), *pointers])
            is_alone = len(kernel.statements) == 1
            body = [line for each in kernel.statements for line in Printer(each, self._names).lines(is_alone=is_alone)]
            if kernel.target is None:
                body = ["bool ok = true;", *body, "return ok;"]
            yield from [""] * bool(at)
            yield f"// {_title(kernel)}"
            yield from (f"inline {'void' if kernel.target else 'bool'} {name}({parameters}) {{", *indented(body), "}")

    def model(self) -> Iterator[str]:
        yield from ("class Model {", "public:")
        for buffer, each in self._parameters.items():
            what = "in one row" if each.rows else "in all"
            yield f"    static constexpr std::size_t {self._names[buffer]}_size = {buffer.size};  // elements {what}"
        body = list(self._infer())
        used = _words("\n".join(body))
        declared = {"batch": "std::size_t"} | {
            self._names[buffer]: f"{'const ' * (buffer.role == Role.INPUT)}{type_name(buffer.dtype)}*"
            for buffer in self._parameters
        }
        parameters = ", ".join(
            f"{'[[maybe_unused]] ' * (name not in used)}{kind} {name}" for name, kind in declared.items()
        )
        yield from ("", *indented([f"bool infer({parameters}) noexcept {{", *indented(body), "}"]))
        if self._lengths:
            arrays = [f"alignas(32) {type_name(dtype)} {dtype.name}s[{size}];" for dtype, size in self._lengths.items()]
            member = (
                "std::vector<Scratch> scratch_ = std::vector<Scratch>(1);" if self.on_heap else "Scratch scratch_{};"
            )
            yield from ("", "private:", *indented(["struct Scratch {", *indented(arrays), "};", member]))
        yield "};"

    def _infer(self) -> Iterator[str]:
        has_rows = self._is_free or self._is_repeated
        if not has_rows:
            yield f"if ({' && '.join(f'batch != {size}' for size in self._batches())}) return batch == 0;"
        elif all(each.rows for each in self._outputs):
            yield "if (batch == 0) return true;"
        calls = [line for batch_pass in self._passes for line in self._pass_lines(batch_pass)]
        if self._has_checks:
            poison = (
                f"detail::spoil({self._names[each.buffer]}, {'rows * ' * bool(each.rows)}{each.buffer.size});"
                for each in self._outputs
            )
            calls = ["bool ok = true;", *calls, "if (!ok) {", *indented(poison), "}"]
        if "rows" in _words("\n".join(calls)):
            yield "const auto rows = static_cast<detail::Index>(batch);"
        if self._lengths:
            yield f"Scratch& scratch = scratch_{'.front()' * self.on_heap};"
        for buffer, offset in self._offsets.items():
            place = f"scratch.{buffer.dtype.name}s{f' + {offset}' if offset else ''}"
            yield f"{type_name(buffer.dtype)}* const {self._names[buffer]} = {place};"
        yield from (*calls, f"return {'ok' if self._has_checks else 'true'};")

    def _pass_lines(self, batch_pass: BatchPass) -> list[str]:
        calls = []
        for kernel in batch_pass.kernels:
            sizes = ["rows" if size == BATCH.kind else size for size in _sizes(kernel)]
            arguments = ", ".join([*sizes, *map(self._argument, _pointers(kernel))])
            call = f"detail::{self._kernels[kernel]}({arguments});"
            calls.append(f"{'ok &= ' * (kernel.target is None)}{call}  // {_title(kernel)}")
        loop = ["for (detail::Index row = 0; row < rows; ++row) {", *indented(calls), "}"]
        return loop if batch_pass.per_row else calls

    def _argument(self, buffer: Buffer) -> str:
        each = self._parameters.get(buffer)
        return self._names[buffer] + (f" + row * {each.row_size}" if each and each.rows else "")


def _title(kernel: Kernel) -> str:
    return f"{'A check: ' * (kernel.target is None)}{', '.join(kernel.ops) or 'A copy'}"


def _pointers(kernel: Kernel) -> list[Buffer]:
    return [buffer for buffer in (*kernel.sources, kernel.target) if buffer and buffer.role != Role.WEIGHT]


def _sizes(kernel: Kernel) -> list[str]:
    used = variables(*kernel.expressions)
    return [atom.kind for atom in (BATCH, ROW) if atom in used]


def _shape(parameter: InferParameter) -> str:
    sizes = list(map(str, parameter.shape))
    if rows := parameter.rows:
        factors = (rows.outer, "batch", parameter.shape[rows.axis] // rows.outer)
        sizes[rows.axis] = " * ".join(str(factor) for factor in factors if factor != 1)
    return f"[{', '.join(sizes)}]"
