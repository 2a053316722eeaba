"""The trainer's end of a refit. It speaks HTTP and needs no vLLM."""

from __future__ import annotations

import http.client
import json
import os
import secrets
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from blockmgr.errors import ConfigError, RefitError
from blockmgr.integrations.vllm import tickets
from blockmgr.registry import Registry
from blockmgr.runtime.handle import seconds

_MAX_REPLY = 1 << 16
_GRACE_SECONDS = 30  # The server's own deadline passes first, and its error says more than ours would.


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
    routes = _Routes(server, api_key, timeout + _GRACE_SECONDS)
    source = {"model": model, "version": version, "partial": partial, "staging": staging, "timeout": timeout}
    with Registry(registry) as board:
        # The server has another working directory.
        url = os.fspath(registry) if "://" in os.fspath(registry) else os.path.abspath(registry)
        routes.post("init_weight_transfer_engine", init_info=source | {"registry": url, "ticket": ticket})
        version = tickets.fetched_version(board, ticket, timeout + _GRACE_SECONDS)
    # On a thread, so that Ctrl-C cannot leave the server paused or in the middle of an update.
    thread = ThreadPoolExecutor(1, "blockmgr-refit")
    try:
        thread.submit(_install, routes, version).result()
    finally:
        thread.shutdown(wait=False)
    return version


def _install(routes: _Routes, version: int | str) -> None:
    # A server that its user has paused may be asleep, and would run on memory that it does not have.
    resume = not routes.get("is_paused")["is_paused"]
    outcome = ""
    try:
        routes.post(f"pause?mode={'wait' if resume else 'keep'}&clear_cache=true")
        routes.post("start_weight_update")
        try:
            routes.post("update_weights", update_info={})
        except RefitError as error:
            if not isinstance(error, _Refusal) or tickets.TORN in str(error):
                resume = False
                raise RefitError(f"{error}. It is left paused: refit all of it again, then POST /resume") from None
            # vLLM 0.35 reports that it is not ready until an update has been finished.
            routes.post("start_weight_update")
            routes.post("finish_weight_update")
            raise
        outcome = "It has the new weights, and may still be paused"
        routes.post("finish_weight_update", weight_version=str(version), if_it_fails=outcome)
    finally:
        if resume:
            routes.post("resume", if_it_fails=outcome)


class _Refusal(RefitError):
    """The server answered."""


class _Routes:
    def __init__(self, server: str, api_key: str | None, timeout: float) -> None:
        self._server, self._timeout = server.rstrip("/"), timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def get(self, route: str) -> Any:
        return self._ask(route, None)

    def post(self, route: str, *, if_it_fails: str = "", **body: Any) -> Any:
        try:
            return self._ask(route, json.dumps(body).encode())
        except RefitError as error:
            if if_it_fails:
                raise RefitError(f"{error}. {if_it_fails}") from None
            raise

    def _ask(self, route: str, body: bytes | None) -> Any:
        request = urllib.request.Request(f"{self._server}/{route}", body, self._headers)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as reply:
                return json.loads(reply.read(_MAX_REPLY))
        except urllib.error.HTTPError as error:
            told = error.read(_MAX_REPLY).decode(errors="replace")
            why = "start it with VLLM_SERVER_DEV_MODE=1" if error.code == 404 else told
            # A proxy that has lost patience says nothing of what the server did.
            kind = RefitError if error.code in (502, 503, 504) else _Refusal
            raise kind(f"{self._server} answered /{route} with {error.code}: {why}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RefitError(f"{self._server} did not answer /{route}: {error}") from error
