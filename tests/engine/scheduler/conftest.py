import time

import pytest

from tests.engine.scheduler.rig import Rig


@pytest.fixture
def rig(monkeypatch):
    def make(*arguments, **settings):
        made = Rig(*arguments, **settings)
        monkeypatch.setattr(time, "monotonic", lambda: made.now)
        return made

    return make
