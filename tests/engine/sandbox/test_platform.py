import errno
import os
import sys
from types import SimpleNamespace

import pytest

from engine.sandbox import platform


@pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")
@pytest.mark.parametrize(("build", "cause"), [("#1 SMP Sun Jan 10 15:06:54 PST 2016", "this is gVisor"), ("#1 SMP Debian 4.19", "Linux 5.13")])  # fmt: skip
def test_the_cause_of_a_missing_landlock_is_named(monkeypatch, build, cause):
    def missing():
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(platform.landlock, "version", missing)
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="x86_64", version=build))
    assert cause in platform.unsupported_reason.__wrapped__()
