"""Call a vLLM server's routes, and put its refusals into sentences. It needs no vLLM."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import json
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from blockmgr.errors import ConfigError, RefitError

LOAD_ADAPTER = "v1/load_lora_adapter"
_MAX_REPLY = 1 << 16


class ServerClient:
    """vLLM's routes, as JSON over HTTP. It keeps no connection, and one thread at a time calls it."""

    def __init__(self, server: str, api_key: str | None, timeout: float) -> None:
        if not isinstance(server, str) or not server.startswith(("http://", "https://")):
            raise ConfigError(f'server is {server!r:.80}; give its URL, such as "http://127.0.0.1:8000"')
        self.url, self._timeout = server.rstrip("/"), timeout
        self.outcome = ""
        """What an error adds about the state that the server is left in."""
        self.answered = False
        """Whether the server itself answered the last call, so that it is known what it did."""
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        try:
            url = urlsplit(server)
        except ValueError as error:
            raise ConfigError(f"server is {server!r:.80}, which is not a URL: {error}") from None
        direct = _is_this_machine(url.hostname or "") or urllib.request.proxy_bypass(url.netloc)
        proxies = {} if direct else urllib.request.getproxies()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        self._proxy_hint = ""
        if url.scheme in proxies:
            self._proxy_hint = f" (through the proxy in {url.scheme}_proxy; add {url.hostname} to no_proxy to avoid it)"

    def call(self, route: str, method: str = "POST", **fields: Any) -> Any:
        body = json.dumps(fields).encode() if method == "POST" else None
        request = urllib.request.Request(f"{self.url}/{route}", body, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as reply:
                return None if route == LOAD_ADAPTER else json.loads(reply.read(_MAX_REPLY) or "null")
        except urllib.error.HTTPError as error:
            self.answered = error.code not in (502, 503, 504)  # Those are from a proxy that has lost patience.
            what, why = f"answered /{route} with {error.code}", _reason(error)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.answered, what, why = False, f"did not answer /{route}", str(error)
        raise RefitError(f"{self.url} {what}{self._proxy_hint}: {why}{self.outcome}")


def _reason(error: urllib.error.HTTPError) -> str:
    if error.code == 404:
        return "start it with VLLM_SERVER_DEV_MODE=1, and give its URL without a route such as /v1"
    if error.code in (401, 403):
        return "pass its key as api_key="
    told: Any = None
    with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
        told = json.loads(error.read(_MAX_REPLY))
    while isinstance(told, dict):  # vLLM's routes put their words under any of these.
        told = told.get("error") or told.get("message") or told.get("detail")
    if not isinstance(told, str):
        return f"{error.reason}; see its log"
    if "Weight transfer not configured" in told or "Invalid init_info for" in told:
        return """start it with --weight-transfer-config '{"backend": "blockmgr"}'"""
    return told.removeprefix("Call to collective_rpc method failed: ").rstrip(".")


def _is_this_machine(host: str) -> bool:
    """A proxy would take these names for itself."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
