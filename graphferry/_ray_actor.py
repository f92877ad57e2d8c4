"""The cluster's actor, under a name that a Ray worker can import: `engine` is not on its path."""

from graphferry.__main__ import use_server_packages

use_server_packages()

from engine.cluster.on_node import actor  # noqa: E402


class Actor(actor.Actor):
    pass
