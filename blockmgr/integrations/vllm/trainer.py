"""The trainer's end of a refit. It speaks HTTP and needs no vLLM."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import json
import os
import secrets
import urllib.error
import urllib.request
from typing import Any, Literal
from urllib.parse import urlsplit

from blockmgr.errors import ConfigError, RefitError
from blockmgr.integrations.vllm import tickets
from blockmgr.registry import Registry
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import seconds
from blockmgr.runtime.signals import interruptible

_MAX_REPLY = 1 << 16
_GRACE_SECONDS = 30  # The server's own deadline passes first, and its error says more than ours would.


@entry_point
def refit(
    server: str,
    registry: str | os.PathLike[str],
    *,
    model: str,
    version: int | str | None = None,
    partial: bool = False,
    staging: Literal["host", "in_place"] = "host",
    timeout: float = 600,
    api_key: str | None = None,
) -> int | str:
    """Make the vLLM server at this URL load `version` of `model`, or else a newer one than it has. Returns the version.

    The server goes on serving while it waits for the version and fetches it. It then lets its running requests finish,
    and new ones wait while it installs the weights. With `partial`, layers that were not published keep their values.
    With "host" `staging` each rank keeps a copy of the version; "in_place" needs none, but reads during the pause.
    `timeout` is for each step. After a RefitError the server has its old weights, unless the error says otherwise.
    """
    if not isinstance(server, str) or not server.startswith(("http://", "https://")):
        raise ConfigError(f'server is {server!r:.80}; give its URL, such as "http://127.0.0.1:8000"')
    if not isinstance(version, int | str | None):
        raise ConfigError(f"version is {version!r:.80}; give the whole number or the name that was published")
    timeout, ticket = seconds(timeout), secrets.token_hex(8)
    client = _ServerClient(server, api_key, timeout + _GRACE_SECONDS)
    source = {"model": model, "version": version, "partial": partial, "staging": staging, "timeout": timeout}
    with Registry(registry) as entries:
        # The server has another working directory.
        url = os.fspath(registry) if "://" in os.fspath(registry) else os.path.abspath(registry)
        source |= {"registry": url, "ticket": ticket}
        interruptible(client.call, "init_weight_transfer_engine", init_info=source)
        version = tickets.fetched_version(entries, ticket, timeout + _GRACE_SECONDS)
    _install(client, version)
    return version


def _install(client: _ServerClient, version: int | str) -> None:
    """Nothing here is interruptible, so that Ctrl-C cannot leave the server paused or in the middle of an update."""
    # A server that its user has paused may be asleep, and would run on memory that it does not have.
    resume = not client.call("is_paused", "GET")["is_paused"]
    client.outcome = ". It keeps its weights"
    try:
        if resume:
            # This lets running requests finish and queues new ones. /pause?mode=wait would answer those with 503.
            client.call("sleep?level=0&mode=wait")
        client.call("pause?mode=keep&clear_cache=true")
        client.call("start_weight_update")
        try:
            client.call("update_weights", update_info={})
        except RefitError as error:
            if client.answered and tickets.HALF_WRITTEN not in str(error):
                raise
            resume, why = False, str(error).removesuffix(client.outcome)
            raise RefitError(f"{why}. It is left paused: refit all of it again, then POST /resume") from None
        client.outcome = ". It has the new weights, and may still be paused"
        client.call("finish_weight_update", weight_version=str(version))
    finally:
        if resume:
            client.call("wake_up?tags=scheduling")


class _ServerClient:
    """vLLM's routes, as JSON over HTTP. It keeps no connection, and belongs to the thread that called `refit`."""

    def __init__(self, server: str, api_key: str | None, timeout: float) -> None:
        self._server, self._timeout = server.rstrip("/"), timeout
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
        request = urllib.request.Request(f"{self._server}/{route}", body, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as reply:
                return json.loads(reply.read(_MAX_REPLY) or "null")
        except urllib.error.HTTPError as error:
            self.answered = error.code not in (502, 503, 504)  # Those are from a proxy that has lost patience.
            what, why = f"answered /{route} with {error.code}", _reason(error)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.answered, what, why = False, f"did not answer /{route}", str(error)
        raise RefitError(f"{self._server} {what}{self._proxy_hint}: {why}{self.outcome}")


def _reason(error: urllib.error.HTTPError) -> str:
    if error.code == 404:
        return "start it with VLLM_SERVER_DEV_MODE=1, and give its URL without a route such as /v1"
    told = error.read(_MAX_REPLY).decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        told = str(json.loads(told)["error"]["message"])
    return told.removeprefix("Call to collective_rpc method failed: ")


def _is_this_machine(host: str) -> bool:
    """A proxy would take these names for itself."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
