"""The trainer's end of a refit. It speaks HTTP and needs no vLLM."""

from __future__ import annotations

import json
import os
import urllib.error
import urllib.request
from typing import Any

from blockmgr.errors import ConfigError, RefitError
from blockmgr.transfer.handle import seconds

_MAX_REPLY = 1 << 16


def refit(
    server: str,
    registry: str | os.PathLike[str],
    *,
    model: str,
    version: int | str | None = None,
    partial: bool = False,
    timeout: float = 600,
    api_key: str | None = None,
) -> None:
    """Make the vLLM server at this URL load the newest version that was published as `model`.

    Running requests finish on the old weights while it fetches. New ones wait until this returns, so publish first.
    `version` is the label that vLLM reports from then on. If this raises, the server goes on serving.
    """
    if not isinstance(server, str) or not server.startswith(("http://", "https://")):
        raise ConfigError(f'server is {server!r:.80}; give its URL, such as "http://127.0.0.1:8000"')
    timeout = seconds(timeout)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})

    def post(route: str, **body: Any) -> None:
        request = urllib.request.Request(f"{server.rstrip('/')}/{route}", json.dumps(body).encode(), headers)
        try:
            # The server's own deadline is the same, and its error says more than a broken connection does.
            urllib.request.urlopen(request, timeout=timeout + 30).close()
        except urllib.error.HTTPError as error:
            why = "start it with VLLM_SERVER_DEV_MODE=1" if error.code == 404 else error.read(_MAX_REPLY).decode()
            raise RefitError(f"{server} answered /{route} with {error.code}: {why}") from None
        except OSError as error:
            raise RefitError(f"{server} did not answer /{route}: {error}") from error

    source = {"registry": os.fspath(registry), "model": model, "timeout": timeout, "partial": partial}
    post("init_weight_transfer_engine", init_info=source)
    post("start_weight_update")
    try:
        post("pause?mode=wait&clear_cache=true")
        post("update_weights", update_info={})
        post("finish_weight_update", weight_version=None if version is None else str(version))
    finally:
        post("resume")
