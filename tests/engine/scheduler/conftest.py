import time

import pytest

from tests.engine.scheduler.rig import Rig


@pytest.fixture
def rig(monkeypatch):
    def make(*arguments, **config):
        made = Rig(*arguments, **config)
        monkeypatch.setattr(time, "monotonic", lambda: made.now)
        return made

    return make
