"""A gradient model's signature: an upstream gradient input for each result, and a gradient output for each input."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from engine.errors import Code
from engine.graph.builder import RANDOM_OPS
from engine.graph.dependencies import dependencies
from engine.graph.describe import SOURCE_MODULE, SOURCE_OP
from engine.importer.interface.gradient import GradientSignature, GradientSpec, chosen, gradient_name
from engine.importer.interface.interface import Interface
from engine.importer.interface.outputs import Output, unique_name
from engine.importer.interpreter.builtins import SYMBOLIC
from engine.importer.interpreter.interpreter import UnsupportedError
from engine.importer.unsupported import by_operator, finding
from engine.lower.autodiff.backward import ErrorReporter, backpropagate, or_zeros
from engine.lower.control_flow.values import Choice, dynamic_list_of
from engine.lower.interpreter import unsupported_error
from engine.lower.rules.helpers import is_static, op, wrap
from engine.lower.signature.inputs import GraphInputs, all_equal
from engine.lower.signature.outputs import describe_leaf, flatten
from engine.lower.tracing.tape import Tape
from engine.lower.tracing.tracer import current
from engine.torch_private import expression, tree_leaves, tree_map


class GradientBuilder:
    """Create it after the graph's inputs are declared and before they are read."""

    def __init__(self, interface: Interface, inputs: GraphInputs, wanted: GradientSpec) -> None:
        self._inputs, self._wanted = inputs, wanted
        self._tape = Tape(current())
        self._sources: dict[str, Any] = {}
        self._position = len(inputs.values)
        """The position of the first upstream gradient among the graph's inputs. State inputs come after them."""
        possible = [
            entry.name
            for position, entry in enumerate(interface.inputs)
            if entry.kind in ("tensor", "sequence")
            and interface.examples[0][position] is not None
            and tree_leaves(interface.sample(position))[0].is_floating_point()
        ]
        self.gradient_signature = GradientSignature(chosen("inputs", wanted.inputs, possible), [])
        for name in self.gradient_signature.inputs:
            self._watch(name)

    def _watch(self, name: str) -> None:
        inputs = self._inputs
        if inputs.given[name] is not True or dynamic_list_of(value := inputs.readers[name]()):
            raise UnsupportedError(f"{name!r} may be left out, or have any length")
        self._sources[name] = tree_map(self._tape.watch, value)
        inputs.readers[name] = lambda: value

    def run(self, forward: Callable[[], Any]) -> dict[Any, tuple[str, Any]]:
        """Records the forward pass. Returns the label and value of each of its outputs, by path."""
        with self._tape.recording():
            results = flatten(forward())
            self._tape.refresh(results)
        return results

    def gradients(self, results: dict[Output, Any], report: ErrorReporter) -> dict[str, Any]:
        floats = {output.name: output for output, result in results.items() if _may_be_float(result)}
        taken, seeds = set(self._inputs.values), []
        for name in chosen("outputs", self._wanted.outputs, floats):
            if not isinstance(result := results[floats[name]], Tensor):
                raise UnsupportedError(f"whether there is an output {name!r}, or how many, depends on the inputs")
            self.gradient_signature.upstream.append(Output(unique_name(gradient_name(name), taken), floats[name].path))
            seeds.append((result, self._upstream(self.gradient_signature.upstream[-1].name, result)))
        found = backpropagate(self._tape, self._tape.steps, seeds, report)

        _refuse_random(found.values())

        def gradient(source: Tensor) -> Tensor:
            return or_zeros([found.get(self._tape.content(source))], [source])[0]

        return {gradient_name(name): tree_map(gradient, source) for name, source in self._sources.items()}

    def _upstream(self, name: str, result: Tensor) -> Tensor:
        tracer = current()
        value = self._inputs.declare(name, describe_leaf(result)[0], None, optional=False)
        inputs = tracer.builder.graph.inputs
        inputs.insert(self._position + len(self.gradient_signature.upstream) - 1, inputs.pop())
        tracer.shapes[value] = result.shape
        shape_env = tracer.shape_env
        if not all(is_static(size) or expression(size) in shape_env.example for size in result.shape):
            # No input has this axis, so no shared axis name enforces its size, and it might silently broadcast.
            fits = all_equal(op.Shape(value), list(result.shape))
            message = f"input {name!r} must have the shape of the output that it is the gradient of"
            value = tracer.checks.after([tracer.checks.assert_value(fits, message, Code.INVALID_INPUT)], value)
        return wrap(value, result.shape)


def _refuse_random(gradients: Iterable[Tensor]) -> None:
    nodes = (value.producer() for value in dependencies(map(current().value, gradients)))
    random = (node.metadata_props for node in nodes if node and node.op_type in RANDOM_OPS)
    places = {(metadata[SOURCE_OP], metadata[SOURCE_MODULE]) for metadata in random}
    reason = "its random draws would not be those of the original's call (for dropout, save the model after eval())"
    if places:
        raise unsupported_error(by_operator(finding(*place, reason=reason) for place in sorted(places)))


def _may_be_float(leaf: Any) -> bool:
    """Whether it can be a floating-point tensor. A Python number has no gradient."""
    if isinstance(leaf, Choice):
        return any(_may_be_float(option) for _, option in leaf.possible())
    if leaf is None or isinstance(leaf, (int, float, *SYMBOLIC)):
        return False
    dtype = describe_leaf(leaf)[0].dtype
    return dtype is not None and dtype.is_floating_point()
