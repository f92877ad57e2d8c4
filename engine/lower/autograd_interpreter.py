"""Extends the interpreter to a model's own calls to autograd, such as `torch.autograd.grad` and `backward()`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from engine.importer.interpreter.builtins import UNSET
from engine.importer.interpreter.interpreter import Instance, Scope, UnsupportedError
from engine.importer.ir.script import Script, ScriptNode
from engine.lower.autodiff.model_calls import gradients
from engine.lower.control_flow.branches import for_each_option
from engine.lower.control_flow.lists import as_static_list
from engine.lower.control_flow.values import Choice, Unknown, narrowed
from engine.lower.control_flow_interpreter import ControlFlowInterpreter
from engine.lower.interpreter import inspected
from engine.lower.options import LoweringOptions
from engine.lower.rules.helpers import known
from engine.lower.tracing.aliasing import Binding, binding_of
from engine.lower.tracing.tape import Tape
from engine.lower.tracing.tracer import Tracer


class AutogradInterpreter(ControlFlowInterpreter):
    """Runs a model that uses autograd under a tape, and any other model as it is."""

    def __init__(self, script: Script, tracer: Tracer, options: LoweringOptions) -> None:
        super().__init__(script, tracer, options)
        self._tape = Tape(tracer, defers_refusals=True)
        self._holders: dict[Binding, Instance] = {}
        """Each `.grad` is the attribute of an object, which branches and loops carry like any other."""

    def run(self, arguments: Sequence[Any]) -> Any:
        if (use := self.script.autograd) is None:
            return super().run(arguments)
        self._tape = self.tracer.tape or self._tape  # a gradient model has its own
        with self._tape.recording():
            for tensor in use.requiring_grad(arguments):
                self._require_grad(tensor)
            return super().run(arguments)

    def own(self, tensor: Tensor, name: str) -> Tensor:
        traced, use = super().own(tensor, name), self.script.autograd
        if use and tensor.requires_grad and any(f"{name}.".startswith(f"{path}.") for path in use.parameters):
            self._require_grad(traced)
        return traced

    def compute(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        if self.script.autograd is None:
            return super().compute(node, args, scope)
        args = list(map(narrowed, args))
        if any(isinstance(narrowed(value), Choice) or value is UNSET for *_, value in inspected(node, args)):
            return super().compute(node, args, scope)  # which comes back here for each option
        call: list[Any] = [node.kind, *args]
        match call:
            case "aten::requires_grad_", tensor, flag:
                return [self._require_grad(tensor) if flag else self._detach(tensor)]
            case "aten::detach_", tensor:
                return [self._detach(tensor)]
            case "aten::retain_grad", tensor:
                self._require_grad(tensor)
                return []
            case "aten::tensor", _, _, _, True:
                return [self._require_grad(*super().compute(node, args, scope))]
            case "aten::set_grad_enabled", flag:
                args = [bool(flag)]
            case "aten::grad", outputs, inputs, upstream, _, create_graph, allow_unused:
                return [self._grad(_listed(outputs), _listed(inputs), _listed(upstream), create_graph, allow_unused)]
            case "aten::backward", outputs, upstream, _, create_graph:
                self._backward(_listed(outputs), _listed(upstream), create_graph)
                return []
            case "prim::grad", tensor:
                return [self._read_grad(tensor)]
        return super().compute(node, args, scope)

    def _require_grad(self, tensor: Tensor) -> Tensor:
        binding = binding_of(tensor)
        self._tape.require_grad(tensor)
        if binding not in self._holders:
            self._holders[binding] = holder = Instance("Tensor", "", attributes={"grad": None})
            self.tracer.mutations.register(holder, binding.created_at)
        return tensor

    def _detach(self, tensor: Tensor) -> Tensor:
        if self._tape.tracks(tensor):
            if self.tracer.shape_env.nested and self.tracer.mutations.is_outer(binding_of(tensor)):
                raise UnsupportedError("it ends the gradient of a tensor from outside its branch or loop; use detach()")
            self._tape.forget(tensor)
        return tensor

    def _grad(
        self, outputs: list[Tensor], inputs: list[Tensor], upstream: list[Any], create_graph: Any, allow_unused: Any
    ) -> list[Tensor | None]:
        if not all(map(self._tape.tracks, inputs)):
            raise UnsupportedError("it differentiates by a tensor that is not known to require a gradient there")
        found = gradients(self._tape, outputs, list(map(binding_of, inputs)), upstream, create_graph)
        if any(gradient is None for gradient in found) and known(allow_unused == 0):
            raise UnsupportedError("it differentiates by a tensor that is not known to lead to its outputs")
        return found

    def _backward(self, outputs: list[Tensor], upstream: list[Any], create_graph: Any) -> None:
        leaves = [binding for binding in self._holders if binding in self._tape.leaves]
        found = gradients(self._tape, outputs, leaves, upstream, create_graph)
        for binding, gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                holder = self._holders[binding]
                self.set_attribute(holder, "grad", _accumulated(holder.attributes["grad"], gradient, create_graph))

    def _read_grad(self, tensor: Tensor) -> Any:
        if self.script.autograd and (kept := self.script.autograd.accumulating):
            raise UnsupportedError(
                f"the .grad of {min(kept)!r} adds up over all calls, and no input can carry it; use torch.autograd.grad"
            )
        holder = self._holders.get(binding_of(tensor))
        if holder is None or (gradient := holder.attributes["grad"]) is None:
            raise UnsupportedError("no call to backward() is known to have reached this tensor")
        if isinstance(gradient, Choice):
            return Choice(gradient.tag, [UNSET if option is None else option for option in gradient.options])
        return gradient


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, Tensor):
        return [] if value is None else [value]
    return list(map(narrowed, as_static_list(value)))


def _accumulated(total: Any, gradient: Tensor, create_graph: Any) -> Any:
    """As in PyTorch, the sum is made in place unless it may be differentiated again."""
    if isinstance(total, Choice):
        return for_each_option(total, lambda option: [_accumulated(option, gradient, create_graph)])[0]
    if total is None or isinstance(total, Unknown):
        return total or gradient.clone()
    return total + gradient if create_graph else total.add_(gradient)
