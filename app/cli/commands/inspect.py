"""`graphferry inspect`."""

from __future__ import annotations

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from app.cli.connecting import connect
from app.cli.errors import Exit
from app.cli.reports import report_model, show_axes
from app.cli.sources import source_of
from app.cli.terminal import Styled, count, echo, print_json, progress, table


def run(arguments: Namespace) -> Exit:
    source = source_of(arguments.model).with_flags(arguments, named=False)
    with connect(arguments, [source]) as client, progress(source.label) as report:
        model = client.convert(source, report)
    if arguments.json:
        print_json(model)
        return Exit.OK
    report_model(source.label, model)
    echo()
    table([[(topic, "dim"), text] for topic, text in _facts(model)], indent=2)
    if arguments.nodes:
        echo()
        table(_node_rows(model["graph"]), ("OPERATOR", "INPUTS", "OUTPUTS", "MODULE", "FROM"), indent=2)
    return Exit.OK


def _facts(model: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "id", model["id"]
    if model["names"]:
        yield "names", ", ".join(model["names"])
    if weights := model["graph"]["initializers"]:
        values = sum(math.prod(weight["shape"]) for weight in weights)
        yield "weights", f"{count(values, 'value')} in {count(len(weights), 'tensor')}"
    operators = Counter(node["op_type"] for _, node, _ in _nodes(model["graph"]))
    yield "operators", ", ".join(f"{number} {operator}" for operator, number in operators.most_common()) or "none"
    if batching := model.get("batching"):
        state = "on" if batching["enabled"] else "turned off" if batching["possible"] else "not possible"
        lengths = ", across lengths" if batching.get("across_lengths") else ""
        yield "batching", f"{state}{lengths}. {batching['reason']}"


def _nodes(graph: dict[str, Any], depth: int = 0) -> Iterator[tuple[int, dict[str, Any], dict[str, Any]]]:
    """Each node with its depth and its graph, those in branches and loops too."""
    for node in graph["nodes"]:
        yield depth, node, graph
        for body in node["attributes"].values():
            if isinstance(body, dict) and "nodes" in body:
                yield from _nodes(body, depth + 1)


def _node_rows(top: dict[str, Any]) -> Iterator[list[Styled]]:
    nodes = list(_nodes(top))
    graphs = {id(graph): graph for _, _, graph in nodes}.values()
    shapes = {value["name"]: value["shape"] for graph in graphs for value in graph.get("values", ())}
    for depth, node, _ in nodes:
        outputs = (f"{name} {show_axes(shapes[name])}" if shapes.get(name) else name for name in node["outputs"])
        origin = node.get("source") or {"module": "", "op": ""}
        operator = ("  " * depth + node["op_type"], "cyan")
        yield [operator, ", ".join(node["inputs"]), ", ".join(outputs), origin["module"], (origin["op"], "dim")]
