"""Authorises a request by its `Host` header, the origin of the page that sent it, and its API key."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from app.auth.api_keys import digest
from engine.errors import Code, GraphferryError, excerpt

HEADERS = (b"host", b"origin", b"sec-fetch-site", b"sec-fetch-mode", b"authorization")
"""Every header that `Access.check` reads."""
PROBES = re.compile(r"/healthz|/readyz|/v2/health/(live|ready)")
_PUBLIC = re.compile(rf"{PROBES.pattern}|/|/docs/?|/openapi\.json|/favicon\.ico|/(page|static-offline-docs)/.+")
# A route that is not listed here needs a full key, so a new route is closed by default.
_INFER_READS = re.compile(r"(/v1)?/models(/[^/]+)?|/ops|/metrics|/v2|/v2/models/.+")
_INFER_POSTS = re.compile(r"/infer|/v1/embeddings|/v2/models/.+/infer|/v2/repository/index")
_HOST = re.compile(r"(?:\[(.*)\]|([^:]*?)\.?)(?::\d*)?", re.DOTALL)
_DEFAULT_PORT = re.compile(r":(80|443)$")


def is_public(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and bool(_PUBLIC.fullmatch(path))


def is_for_inference(method: str, path: str) -> bool:
    """Whether an infer-only key may use this route."""
    routes = {"GET": _INFER_READS, "HEAD": _INFER_READS, "POST": _INFER_POSTS}.get(method)
    return bool(routes and routes.fullmatch(path))


def needs_full_key(what: str) -> GraphferryError:
    return _forbidden(f"This key may only run stored models, and not {what}. Use a key given with --api-key.")


def host_name(authority: str) -> str:
    """The host of `host:port` in lower case, without the brackets of an IPv6 address."""
    match = _HOST.fullmatch(authority.lower())
    return (match[1] or match[2] or "") if match else authority.lower()


def is_loopback(name: str) -> bool:
    address = _parse_address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def normalise_origin(origin: str) -> str:
    return _DEFAULT_PORT.sub("", origin.lower().rstrip("/"))


@dataclass(frozen=True)
class Access:
    full_keys: Sequence[str] = ()
    infer_keys: Sequence[str] = ()
    """Both lists hold digests. If both are empty, no key is required."""
    hosts: Sequence[str] = ()
    """Further allowed host names. `*` matches any, and `*.example.com` any subdomain."""
    origins: Sequence[str] = ()
    is_local: bool = True
    """Whether the server listens only on loopback."""

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> bool:
        """Raises if the request is not allowed. Otherwise returns whether its sender may upload models."""
        host, origin, site, mode, authorization = (headers.get(name, b"").decode("latin-1") for name in HEADERS)
        if host and not self._is_allowed_host(host_name(host)):
            raise _forbidden(
                f"This server does not answer to the host name {excerpt(host)}. "
                "Use its own address, or add the name to --allowed-hosts."
            )
        if is_public(method, path):
            return False
        is_link = method == "GET" and mode == "navigate"  # the linking page cannot read the response
        if not is_link and self._is_cross_origin(origin, site, host):
            raise _forbidden(
                f"A page from another origin ({excerpt(origin or site)}) may not use this server. "
                "If that is this server's address behind a proxy, add it to --allowed-origins."
            )
        if not (self.full_keys or self.infer_keys) or self._is_full_key(authorization):
            return True
        if not is_for_inference(method, path):
            raise needs_full_key("upload, change or download them")
        return False

    def _is_allowed_host(self, name: str) -> bool:
        """Guards against DNS rebinding, where a page points its own name at this server to pass as same-origin."""
        if is_loopback(name) or name in self.hosts:
            return True
        if any(each.startswith("*") and name.endswith(each[1:]) for each in self.hosts):
            return True
        # An IP address cannot be rebound, and nor can a name without a dot (a container's), which is not in public DNS.
        return not self.is_local and (_parse_address(name) is not None or "." not in name)

    def _is_cross_origin(self, origin: str, site: str, host: str) -> bool:
        origin = normalise_origin(origin)
        if origin in self.origins:
            return False
        is_own = not origin or origin.partition("://")[2] == normalise_origin(host) != ""
        return not is_own or site not in ("", "same-origin", "none")

    def _is_full_key(self, authorization: str) -> bool:
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise GraphferryError(
                Code.UNAUTHORIZED, "This server needs an API key. Send the header 'Authorization: Bearer KEY'."
            )
        # All digests have the same length and all are compared, so the time taken reveals nothing about any key.
        sent = digest(key.strip().encode("latin-1"))
        is_full, is_infer = (
            sum(hmac.compare_digest(sent, each) for each in keys) for keys in (self.full_keys, self.infer_keys)
        )
        if not (is_full or is_infer):
            raise GraphferryError(Code.UNAUTHORIZED, "The API key is not one of this server's. Check it, and retry.")
        return bool(is_full)


def _parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _forbidden(detail: str) -> GraphferryError:
    return GraphferryError(Code.FORBIDDEN, detail)
