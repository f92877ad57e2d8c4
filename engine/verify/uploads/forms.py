"""The forms of an upload that are compared, and their sessions. Each is made when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.graph.describe import dtype_name
from engine.verify.uploads import variants
from engine.verify.uploads.compare import ROUNDING
from engine.verify.uploads.evaluator import is_trusted

_QUANTISED_JITTER = 1e-4
"""Enough to move some values to the next step of an 8-bit grid, as another order of rounding does."""
_JITTERED_COPIES = 3


@dataclass(frozen=True)
class Forms:
    served: ir.Model
    files: OnnxFiles
    """Of `served`."""
    corrected: Collection[str]
    """The operators whose kernels were corrected."""
    uploaded: Callable[[], ir.Model] | None
    """Gives the file as it came. None if that is what is served."""
    plain: Callable[[], ir.Model]
    """Gives the file at the served opset, with nothing else changed."""
    without: Callable[[Collection[str]], ir.Model]
    """Gives the served model with these operators left uncorrected."""
    to_files: Callable[[ir.Model], OnnxFiles]


def _without_prepacking(options: Any) -> None:
    """Packing the weights takes longer than a few runs gain by it."""
    options.add_session_config_entry("session.disable_prepacking", "1")


def open_session(files: OnnxFiles, *, optimise: bool) -> Session:
    packs = files.weights is not None or b"MatMulNBits" in files.graph[: 1 << 20]
    return Session(files, optimise=optimise, configure=None if packs else _without_prepacking)


class Sessions:
    """All but `served` have the optimiser off."""

    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self.served = open_session(forms.files, optimise=True)
        nodes = list(forms.served.graph.all_nodes())
        dtypes = {value.dtype for node in nodes for value in (*node.inputs, *node.outputs) if value is not None}
        self.rounding = max((ROUNDING.get(dtype_name(dtype), 0.0) for dtype in dtypes if dtype), default=0.0)
        """The tolerance of the narrowest float in the graph."""
        self.jitter = _QUANTISED_JITTER if any("Quantize" in node.op_type for node in nodes) else 0.0
        self.has_loops = any(node.op_type == "Loop" for node in nodes)

    def of(self, model: ir.Model) -> Session:
        return open_session(self._forms.to_files(model), optimise=False)

    def changed(self, change: Callable[[ir.Model], None]) -> Session:
        model = self._forms.served.clone()
        change(model)
        return self.of(model)

    def if_it_loads(self, make: Callable[[], ir.Model]) -> Session | None:
        try:
            return self.of(make())
        except GraphferryError:
            return None

    @cached_property
    def original(self) -> Session | None:
        """A model with a data file would need a second one."""
        if self._forms.uploaded is None:
            return self.unoptimised
        return None if self._forms.files.weights else self.if_it_loads(self._forms.uploaded)

    @cached_property
    def unoptimised(self) -> Session:
        return open_session(self._forms.files, optimise=False)

    @cached_property
    def limited(self) -> Session:
        return self.changed(variants.limit_loops)

    @cached_property
    def plain(self) -> ir.Model:
        return self._forms.plain()

    @cached_property
    def trusted(self) -> list[ir.Node]:
        return [node for node in self.plain.graph if is_trusted(node)]

    @cached_property
    def tapped(self) -> Session:
        """Also gives what the trusted nodes read and make."""
        names = {str(value.name) for node in self.trusted for value in (*node.inputs, *node.outputs) if value}
        return self.changed(partial(variants.tap, names=sorted(names)))

    @cached_property
    def measuring(self) -> Session:
        return self.changed(variants.count_elements)

    def jittered(self) -> Iterator[Session]:
        """One at a time, since each holds a copy of the weights. Those in a data file stay as they are."""
        change = partial(variants.jitter_weights, random=np.random.default_rng(0), least=self.jitter)
        for _ in range(_JITTERED_COPIES):
            yield self.unoptimised if self._forms.files.weights else self.changed(change)
