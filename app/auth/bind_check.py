"""Checks at start-up that it is safe to listen on the given address, and builds the access rules for it."""

from __future__ import annotations

import logging
import resource
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app.auth.access import Access, host_name, is_loopback, normalise_origin
from app.auth.api_keys import configured_keys, generated_key
from app.errors import bad_request
from app.settings import HttpLimits, Settings
from engine.sandbox.platform import unconfined_reason

log = logging.getLogger("graphferry")
_OTHER_DESCRIPTORS = 2048
"""Reserved for connections past the limit, uploads, downloads and child processes."""


def decide_access(settings: Settings, address: str, data_dir: Path) -> Access:
    """`address` is what `--host` resolved to. Raises if it is unsafe to listen there."""
    is_local = is_loopback(address)
    _check_sandbox(settings, is_local)
    full = configured_keys(settings.api_key, settings.api_key_file, "--api-key")
    infer = configured_keys(settings.infer_key, settings.infer_key_file, "--infer-key")
    if set(full) & set(infer):
        raise bad_request("One key is both an --api-key and an --infer-key. Give it as one kind only.")
    if settings.make_key and not full and not settings.allow_anonymous:
        full = [generated_key(data_dir)]
    if not (is_local or full or infer):
        if not settings.allow_anonymous:
            raise bad_request(
                f"Listening on {address} would let anyone on the network run programs here. Give a key with "
                "--api-key (GRAPHFERRY_API_KEY), have one made with --make-key, or opt out with --allow-anonymous."
            )
        log.warning("There is no API key, so anyone who can reach this server can upload, run and delete models.")
    hosts = [host_name(each.split("://")[-1].rstrip("/")) for each in settings.allowed_hosts]
    if not is_local and not hosts:  # with keys any host name is safe, since a DNS-rebinding page has no key
        hosts = ["*"] if full or infer else [socket.gethostname().lower()]
    if without_scheme := [each for each in settings.allowed_origins if "://" not in each]:
        raise bad_request(f"--allowed-origins takes origins such as https://example.com, not {without_scheme[0]!r}.")
    origins = list(map(normalise_origin, settings.allowed_origins))
    hosts += [host_name(settings.host), *(host_name(each.partition("://")[2]) for each in origins)]
    return Access(full, infer, hosts, origins, is_local)


def _check_sandbox(settings: Settings, is_local: bool) -> None:
    if not (reason := unconfined_reason(settings)):
        return
    risk = f"Models cannot be confined ({reason.rstrip('.')}), so an upload can do whatever this user can."
    if not is_local and not settings.allow_unconfined:
        raise bad_request(f"{risk} Listen on loopback, or opt out with --allow-unconfined.")
    log.warning("%s", risk)


def fit_to_file_limit(limits: HttpLimits, ports: int = 1) -> HttpLimits:
    """Raises the limit on open files to suit --max-connections on each port, or else lowers --max-connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = limits.max_connections * ports + _OTHER_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return limits
    with suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    if (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) >= wanted:
        return limits
    allowed = min(limits.max_connections, max(soft - _OTHER_DESCRIPTORS, soft // 3) // ports)
    log.warning("Only %d files may be open, so --max-connections is %d. Raise ulimit -n for more.", soft, allowed)
    return replace(limits, max_connections=allowed)
