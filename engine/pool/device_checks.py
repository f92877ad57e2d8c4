"""Remembers how each build did on each kind of GPU, until the server stops. A new driver may change the outcome."""

from __future__ import annotations

import logging

from engine.devices import DeviceCheck

log = logging.getLogger("graphferry")
_MAX_BUILDS, _MAX_KINDS, _MAX_CHARS = 1 << 14, 16, 600
_STATUSES = ("passed", "partial", "failed", "unchecked")


class DeviceChecks:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[str, DeviceCheck]] = {}

    def of(self, key: str) -> list[DeviceCheck]:
        return list(self._by_key.get(key, {}).values())

    def statuses(self, key: str) -> dict[str, str]:
        """By the kind of GPU."""
        return {check.device: check.status for check in self.of(key)}

    def record(self, key: str, reported: DeviceCheck) -> None:
        """A failure is final, even if another GPU of that kind passed. The report is bounded, since it is untrusted."""
        check = DeviceCheck(*(str(text)[:_MAX_CHARS] for text in reported))
        checks = self._by_key.setdefault(key, {})
        if len(self._by_key) > _MAX_BUILDS:
            del self._by_key[next(iter(self._by_key))]
        has_room = check.device in checks or len(checks) < _MAX_KINDS
        if has_room and check.status in _STATUSES and self.statuses(key).get(check.device) != "failed":
            checks[check.device] = check
            if check.status == "failed":
                log.warning("The model %s failed its check on %r. %r", key, check.device, check.detail)
