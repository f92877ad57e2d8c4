"""Checks the operators in branches that no probe reached, by forcing a call to take those branches."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from engine.importer.interface.interface import InputValues, Interface
from engine.importer.interpreter.execution_path import Branch, ExecutionPath, LoopLimitError
from engine.verify.calls import ReferenceCall
from engine.verify.diagnosis.diagnosis import Diagnoser
from engine.verify.probes.budget import Budget, lockstep_work
from engine.verify.probes.probes import Probe, Probes

_LOCKSTEP_STEP_WORK = 3e6
"""The cost of one interpreter step, as the multiply-adds that would take as long."""


def check_unreached(
    interface: Interface, sides: Collection[Branch], probes: Probes, diagnoser: Diagnoser, budget: Budget
) -> bool:
    """Returns whether every side was checked, which PyTorch or the budget may prevent. Raises for a wrong operator."""
    example = interface.examples[0]
    if probes.is_costly and not budget.allows(
        probes.work * len(sides) + lockstep_work(interface.execution_path(example))
    ):
        return False

    def check(probe: Probe, inputs: InputValues, execution_path: ExecutionPath) -> bool:
        named = replace(probe, name=f"{probe.name}, forced down a side that no input reached")
        return diagnoser.check_forced(ReferenceCall(named, inputs, {}, execution_path, {}, {}, {}), sides)

    left, is_complete = list(sides), True
    routes: list[list[Branch]] = []
    while left and (route := _route(interface, example, left, routes)):
        forced, execution_path = route
        left = [side for side in left if side not in execution_path.branches]
        if routes and not budget.allows(probes.work * len(left) + lockstep_work(execution_path)):
            return False
        routes.append(forced)
        if not check(Probe("the first example", iter(())), example, execution_path):
            is_complete = False
            continue
        for probe in probes.value_probes():
            if budget.allows(probes.work + execution_path.steps * _LOCKSTEP_STEP_WORK):
                inputs = next(probe.candidates)
                if other := _forced_path(interface, inputs, forced):
                    check(probe, inputs, other)
    return is_complete and not left


def _route(
    interface: Interface, inputs: InputValues, wanted: list[Branch], earlier: list[list[Branch]]
) -> tuple[list[Branch], ExecutionPath] | None:
    """Chooses sides to force so that one call takes the most `wanted` sides, since each path must be lowered.

    A wanted side may be nested in one that an `earlier` route forced.
    """
    best: tuple[list[Branch], ExecutionPath] | None = None
    for side in reversed(wanted):  # a side is listed after those inside it
        starts = [best[0]] if best else [[], *(route[:end] for route in earlier for end in range(1, len(route) + 1))]
        for start in starts:
            execution_path = _forced_path(interface, inputs, forced := [*start, side])
            if execution_path and execution_path.branches.issuperset(forced):
                best = forced, execution_path
                break
    return best


def _forced_path(interface: Interface, inputs: InputValues, forced: Collection[Branch]) -> ExecutionPath | None:
    try:
        execution_path = interface.execution_path(inputs, forced=forced)
    except LoopLimitError:
        return None
    return execution_path if execution_path.returned else None
