"""What verification reports: a summary when it succeeds, and an error with the failing input when it does not."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from engine.tensors.ports import Datum

_TIMEOUT_SECONDS = 600


def success_report(runs: int, max_abs_error: float, caveats: Sequence[str], *, unfinished: bool) -> dict[str, Any]:
    """A description's `verification` field. `unfinished` says that the work limit left probes out."""
    report = {"status": "partial" if caveats else "passed", "runs": runs, "max_abs_error": max_abs_error}
    return report | ({"detail": " ".join(caveats)} if caveats else {}) | ({"unfinished": True} if unfinished else {})


class MismatchError(GraphferryError):
    """A graph gave a wrong answer for `feed`. The error keeps that input, so that other builds can be tested on it.

    `is_wrong` checks any graph's outputs for `feed`. It returns False if the outputs that it needs are missing.
    """

    def __init__(
        self, detail: str, feed: Mapping[str, Datum], is_wrong: Callable[[Mapping[str, Datum]], bool], **extra: Any
    ) -> None:
        super().__init__(Code.VERIFICATION_FAILED, detail, **extra)
        self.feed, self._is_wrong = feed, is_wrong

    def refutes(self, session: Session) -> bool:
        """Whether the session's graph also gives a wrong answer for the feed. Rejecting the feed is not wrong."""
        try:
            outputs = session.run_within(_TIMEOUT_SECONDS, self.feed)
        except GraphferryError:
            return False
        return self._is_wrong(outputs)
