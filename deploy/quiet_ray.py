#!/usr/bin/env python3
"""The `ray` command, for a head or a node that neither reports usage nor turns to a public name server.

Ray learns its own address from a socket towards such a server. The variable that stops that also makes `ray start`
refuse to join a cluster, so here it reaches only the processes that the command starts.
"""

import os
import socket

if __name__ == "__main__":
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # With reports turned off, a head would still send one to say so, unless their address is none.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="off")

    from ray._private import ray_constants, services
    from ray.scripts.scripts import main

    ray_constants.ENABLE_RAY_CLUSTER = True
    seen_from = services.node_ip_address_from_perspective
    services.node_ip_address_from_perspective = lambda head: seen_from(head or f"{socket.gethostname()}:6379")
    main()
