"""Decides, before the server starts, whether it may listen where it was asked to, and for whom."""

from __future__ import annotations

import logging
import resource
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from app.auth.access import Access, host_name, is_loopback, plain_origin
from app.auth.api_keys import given_keys, made_key
from app.http.errors import bad_request
from app.settings import HttpLimits, Settings
from engine.sandbox.policy import unconfined_reason

log = logging.getLogger("graphferry")
_OTHER_DESCRIPTORS = 2048
"""For connections past the limit, uploads, downloads and children."""


def decide_access(settings: Settings, address: str, data_dir: Path) -> Access:
    """`address` is what `--host` came to. Raises if it is unsafe to listen there."""
    is_local = is_loopback(address)
    _check_confinement(settings, is_local)
    full = given_keys(settings.api_key, settings.api_key_file, "--api-key")
    infer = given_keys(settings.infer_key, settings.infer_key_file, "--infer-key")
    if set(full) & set(infer):
        raise bad_request("One key is both an --api-key and an --infer-key. Give it as one kind only.")
    if settings.make_key and not full and not settings.allow_anonymous:
        full = [made_key(data_dir)]
    if not (is_local or full or infer):
        if not settings.allow_anonymous:
            raise bad_request(
                f"Listening on {address} would let anyone on the network run programs here. Give a key with "
                "--api-key (GRAPHFERRY_API_KEY), have one made with --make-key, or opt out with --allow-anonymous."
            )
        log.warning("There is no API key, so anyone who can reach this server can upload, run and delete models.")
    hosts = [host_name(each.split("://")[-1].rstrip("/")) for each in settings.allowed_hosts]
    if not is_local and not hosts:  # a page that has borrowed the address still has no key
        hosts = ["*"] if full or infer else [socket.gethostname().lower()]
    if unschemed := [each for each in settings.allowed_origins if "://" not in each]:
        raise bad_request(f"--allowed-origins takes origins such as https://example.com, not {unschemed[0]!r}.")
    origins = list(map(plain_origin, settings.allowed_origins))
    hosts += [host_name(settings.host), *(host_name(each.partition("://")[2]) for each in origins)]
    return Access(full, infer, hosts, origins, is_local)


def _check_confinement(settings: Settings, is_local: bool) -> None:
    if not (obstacle := unconfined_reason(settings)):
        return
    risk = f"Models cannot be confined ({obstacle.rstrip('.')}), so an upload can do whatever this user can."
    if not is_local and not settings.allow_unconfined:
        raise bad_request(f"{risk} Listen on loopback, or opt out with --allow-unconfined.")
    log.warning("%s", risk)


def within_descriptors(config: HttpLimits) -> HttpLimits:
    """Raises the limit on open files to suit --max-connections, or else lowers that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = config.max_connections + _OTHER_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return config
    with suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
    if (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) >= wanted:
        return config
    most = min(config.max_connections, max(soft - _OTHER_DESCRIPTORS, soft // 3))
    log.warning("Only %d files may be open, so --max-connections is %d. Raise ulimit -n for more.", soft, most)
    return replace(config, max_connections=most)
