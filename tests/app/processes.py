"""Watching a server's processes."""

import time
from contextlib import suppress

import numpy as np
import psutil

FOREVER = [np.array(2**62)]
"""For the countdown model."""


def eventually(condition):
    """Waits for something to become true. The limit only keeps a failure from hanging."""
    for _ in range(2400):
        if found := condition():
            return found
        time.sleep(0.05)
    raise AssertionError("it never happened")


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until_busy(worker):
    start = worker.cpu_times().user
    eventually(lambda: worker.cpu_times().user > start + 0.2)
