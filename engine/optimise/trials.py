"""Trial runs that check the batchability verdict and the fused graph. They can catch a bug, but prove nothing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.optimise.samples import Sample, Sampler
from engine.tensors.compare import agree
from engine.tensors.ports import TensorSpec

_RUN_TIMEOUT = 20.0
_SHORTER = 3

Outcome = dict[str, Any] | GraphferryError


def _session(model: OnnxFiles | bytes) -> Session:
    """Disables prepacking of weights, which takes longer than it would save in these few runs."""
    return Session(model, configure=lambda options: options.add_session_config_entry("session.disable_prepacking", "1"))


def _outcome(session: Session, sample: Sample) -> Outcome:
    try:
        return session.run_within(_RUN_TIMEOUT, sample)
    except GraphferryError as error:
        return error


def _same(got: Outcome, expected: Outcome, slack: float) -> bool:
    if isinstance(got, GraphferryError) or isinstance(expected, GraphferryError):
        return isinstance(got, GraphferryError) and isinstance(expected, GraphferryError) and got.code == expected.code
    return all(agree(got[name], array, slack) for name, array in expected.items())


class Trials:
    """Both checks share the runs of the original model, since each run makes the conversion slower."""

    def __init__(self, files: OnnxFiles, inputs: Sequence[TensorSpec], examples: Sequence[bytes]) -> None:
        self._session = _session(files)
        self._sampler = Sampler(inputs, examples)
        self._plain = self._try(self._sampler.draw(1))

    def _try(self, sample: Sample) -> tuple[Sample, Outcome]:
        return sample, _outcome(self._session, sample)

    @cached_property
    def _adversarial(self) -> tuple[Sample, Outcome]:
        return self._try(self._sampler.adversarial(self._plain[0]))

    def changed_by_merging(self) -> str | None:
        """The name of an output that changes when another row is batched first. None too if the model refuses it."""
        (sample, alone), (_, merged) = self._plain, self._adversarial
        if isinstance(merged, GraphferryError):
            other = self._sampler.draw(1)
            _, merged = self._try({name: np.concatenate([other[name], array]) for name, array in sample.items()})
        if isinstance(alone, GraphferryError) or isinstance(merged, GraphferryError):
            return None
        return next((name for name, array in alone.items() if not agree(merged[name][1:], array)), None)

    def matched_by(self, graph: bytes, slack: float) -> bool:
        """Whether `graph` gives the model's results and errors. False if the model refuses even the plain input."""
        plain = self._plain[0]
        runs = [self._plain, self._adversarial]
        shorter = self._sampler.draw(1, _SHORTER)
        if any(shorter[name].shape != array.shape for name, array in plain.items()):
            runs.append(self._try(shorter))
        if indices := {
            name: np.full_like(a, np.iinfo(a.dtype).max) for name, a in plain.items() if a.dtype.kind == "i"
        }:
            runs.append(self._try(plain | indices))
        session = _session(graph)
        answered = not isinstance(self._plain[1], GraphferryError)
        return answered and all(_same(_outcome(session, sample), expected, slack) for sample, expected in runs)
