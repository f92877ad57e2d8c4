"""Checks the operators on the sides of branches that no input reached, by forcing a call to go there."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from engine.importer.interface.interface import Given, Interface
from engine.importer.interpreter.execution_path import EndlessError, ExecutionPath, Side
from engine.verify.calls import Call
from engine.verify.diagnosis.diagnosis import Inquiry
from engine.verify.probes.budget import Budget
from engine.verify.probes.probes import Probe, Probes

_TRACING_A_STEP, _FOLLOWING_A_STEP = 3e7, 3e6
"""In multiply-adds that would take as long."""


def check_unreached(
    interface: Interface, sides: Collection[Side], probes: Probes, inquiry: Inquiry, budget: Budget
) -> bool:
    """False if PyTorch fails on one of the sides when it is forced there. A wrong operator raises."""
    example = interface.examples[0]

    def check(probe: Probe, given: Given, course: ExecutionPath) -> bool:
        named = replace(probe, name=f"{probe.name}, forced down a side that no input reached")
        return inquiry.check_forced(Call(named, given, {}, course, {}, {}, {}), course.sides.intersection(sides))

    left, is_complete = list(sides), True
    routes: list[list[Side]] = []
    while left and (route := _route(interface, example, left, routes)):
        forced, course = route
        left = [side for side in left if side not in course.sides]
        if routes and not budget.allows(probes.work * len(left) + course.steps * _TRACING_A_STEP):
            return False
        routes.append(forced)
        if not check(Probe("the first example", iter(())), example, course):
            is_complete = False
            continue
        for probe in probes.of_values():
            if budget.allows(probes.work + course.steps * _FOLLOWING_A_STEP):
                given = next(probe.tries)
                if other := _course(interface, given, forced):
                    check(probe, given, other)
    return is_complete and not left


def _route(
    interface: Interface, given: Given, wanted: list[Side], earlier: list[list[Side]]
) -> tuple[list[Side], ExecutionPath] | None:
    """Sides to force so that a call takes as many of the wanted ones as it can, since each course costs a trace.

    A side may lie inside one that an `earlier` route forced.
    """
    best: tuple[list[Side], ExecutionPath] | None = None
    for side in reversed(wanted):  # a side is listed after those inside it
        starts = [best[0]] if best else [[], *(route[:end] for route in earlier for end in range(1, len(route) + 1))]
        for start in starts:
            course = _course(interface, given, forced := [*start, side])
            if course and course.sides.issuperset(forced):
                best = forced, course
                break
    return best


def _course(interface: Interface, given: Given, forced: Collection[Side]) -> ExecutionPath | None:
    try:
        course = interface.course(given, forced=forced)
    except EndlessError:
        return None
    return course if course.returned else None
