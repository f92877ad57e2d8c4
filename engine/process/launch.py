"""The entry point of every child: `python -m engine.process.launch PARENT SANDBOX MODULE ARGUMENT...`.

It enters the sandbox before the module's imports, which take seconds and may start threads that Landlock would miss.
"""

from __future__ import annotations

import gc
import logging
import runpy
import sys

from engine.process.spawn import tie_to
from engine.sandbox.enter import confine_to

if __name__ == "__main__":
    parent, sandbox = sys.argv[1:3]
    del sys.argv[:3]
    tie_to(int(parent))
    if sandbox:
        logging.basicConfig(format="%(message)s")  # the server's log adds the rest
        confine_to(sandbox)
    gc.disable()  # imports make little garbage, and looking for it slows them; init_child undoes this
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
