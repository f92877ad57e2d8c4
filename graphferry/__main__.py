"""The `graphferry` command. It also finds the server's packages, `app` and `engine`, for graphferry's own processes."""

from __future__ import annotations

import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
SERVER_ROOT = _PACKAGE / "_server" if (_PACKAGE / "_server").is_dir() else _PACKAGE.parent
"""A wheel has them inside this package, where they cannot shadow anyone's. A checkout has them beside it."""


def use_server_packages() -> None:
    """Never for the user's own process."""
    sys.path.insert(0, str(SERVER_ROOT))


def main() -> None:
    use_server_packages()
    from app import cli  # noqa: PLC0415

    cli.main()


if __name__ == "__main__":
    main()
