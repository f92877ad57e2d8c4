"""A few runs of the model. They guard against a fault in a proof, a rewrite or a kernel, and prove nothing alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.optimise.samples import Feed, Sampler
from engine.tensors.compare import agree
from engine.tensors.ports import TensorSpec

_SECONDS_A_RUN = 20.0
_SHORTER = 3

Outcome = dict[str, Any] | GraphferryError


def _session(model: OnnxFiles | bytes) -> Session:
    """Packing the weights takes longer than these few runs would gain by it."""
    return Session(model, configure=lambda options: options.add_session_config_entry("session.disable_prepacking", "1"))


def _outcome(session: Session, feed: Feed) -> Outcome:
    try:
        return session.run_within(_SECONDS_A_RUN, feed)
    except GraphferryError as error:
        return error


def _same(got: Outcome, expected: Outcome, slack: float) -> bool:
    if isinstance(got, GraphferryError) or isinstance(expected, GraphferryError):
        return isinstance(got, GraphferryError) and isinstance(expected, GraphferryError) and got.code == expected.code
    return all(agree(got[name], array, slack) for name, array in expected.items())


class Trials:
    """Both questions are put to the same runs, since each run adds to the time of a conversion."""

    def __init__(self, files: OnnxFiles, inputs: Sequence[TensorSpec], examples: Sequence[bytes]) -> None:
        self._session = _session(files)
        self._sampler = Sampler(inputs, examples)
        self._plain = self._try(self._sampler.draw(1))

    def _try(self, feed: Feed) -> tuple[Feed, Outcome]:
        return feed, _outcome(self._session, feed)

    @cached_property
    def _hostile(self) -> tuple[Feed, Outcome]:
        return self._try(self._sampler.hostile(self._plain[0]))

    def changed_by_merging(self) -> str | None:
        """The name of an output that changes when another row is put first. Inputs that are refused show nothing."""
        (feed, alone), (_, merged) = self._plain, self._hostile
        if isinstance(merged, GraphferryError):
            other = self._sampler.draw(1)
            _, merged = self._try({name: np.concatenate([other[name], array]) for name, array in feed.items()})
        if isinstance(alone, GraphferryError) or isinstance(merged, GraphferryError):
            return None
        return next((name for name, array in alone.items() if not agree(merged[name][1:], array)), None)

    def matched_by(self, copy: bytes, slack: float) -> bool:
        """Whether another graph answers and refuses as the model does. One answer at least must have been compared."""
        plain = self._plain[0]
        runs = [self._plain, self._hostile]
        shorter = self._sampler.draw(1, _SHORTER)
        if any(shorter[name].shape != array.shape for name, array in plain.items()):
            runs.append(self._try(shorter))
        if indices := {
            name: np.full_like(a, np.iinfo(a.dtype).max) for name, a in plain.items() if a.dtype.kind == "i"
        }:
            runs.append(self._try(plain | indices))
        session = _session(copy)
        answered = not isinstance(self._plain[1], GraphferryError)
        return answered and all(_same(_outcome(session, feed), expected, slack) for feed, expected in runs)
