"""Runs one Ray node until its input closes: `python -m tests.support.cluster.daemon head|member PORT CPUS GPUS`.

`ray start` will not do. It joins a node to a head only with address discovery on, which opens a socket towards a
public name server and listens beyond loopback; and on a head it always runs the process that reports usage.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams

_TRIMMED = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "event_stats": False,
    "memory_monitor_refresh_ms": 0,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
    "worker_niceness": 0,  # at Ray's 15, any other busy process on these cores starves the actors and their workers
}
"""Ray's idle work would otherwise take a share of the cores that are being measured."""


class _WithoutDashboard(Node):
    def start_api_server(self, **_: Any) -> None:
        """Usage reports and the search for a cloud's metadata service both run in that process."""


def _start(is_head: bool, port: int, cpus: int, gpus: int) -> Node:
    head = {"gcs_server_port": port, "_system_config": _TRIMMED, "no_monitor": True}
    role: dict[str, Any] = head if is_head else {"gcs_address": f"127.0.0.1:{port}"}
    parameters = RayParams(
        node_ip_address="127.0.0.1", num_cpus=cpus, num_gpus=gpus, resources={"TPU": 0},  # a TPU's type is metadata
        object_store_memory=100 << 20, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=None,
        include_dashboard=False, temp_dir=os.environ["RAY_TMPDIR"], **role,
        include_log_monitor=False,  # type: ignore[arg-type]  # Ray annotates it as text
    )  # fmt: skip
    return _WithoutDashboard(parameters, head=is_head, spawn_reaper=False)


if __name__ == "__main__":
    node = _start(sys.argv[1] == "head", *map(int, sys.argv[2:]))
    print(node.node_id, flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False, allow_graceful=False)
