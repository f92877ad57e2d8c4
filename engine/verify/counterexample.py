"""A refusal that keeps the input on which the answer was wrong, so that other builds can be tried on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from engine.tensors.ports import Datum

_SECONDS = 600


class MismatchError(GraphferryError):
    """A graph gave a wrong answer for `feed`, which is what `Session.run` takes.

    `is_wrong` judges the outputs of any graph for that feed. It returns False where the outputs it needs are missing.
    """

    def __init__(
        self, detail: str, feed: Mapping[str, Datum], is_wrong: Callable[[Mapping[str, Datum]], bool], **extra: Any
    ) -> None:
        super().__init__(Code.VERIFICATION_FAILED, detail, **extra)
        self.feed, self._is_wrong = feed, is_wrong

    def refutes(self, session: Session) -> bool:
        """Whether that graph also answers the feed wrongly. A refusal is no wrong answer."""
        try:
            outputs = session.run_within(_SECONDS, self.feed)
        except GraphferryError:
            return False
        return self._is_wrong(outputs)
