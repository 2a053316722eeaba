"""The trainer's end of a refit. It speaks HTTP and needs no vLLM."""

from __future__ import annotations

import functools
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any, Literal

from blockmgr.errors import ConfigError, FleetRefitError, RefitError
from blockmgr.integrations.vllm import tickets
from blockmgr.integrations.vllm.routes import LOAD_ADAPTER, ServerClient
from blockmgr.registry.url import absolute
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import seconds
from blockmgr.runtime.signals import interruptible
from blockmgr.runtime.threads import start_thread
from blockmgr.weights.discovery import ModelDirectory, Version, checked_version
from blockmgr.weights.receive.mapping import Source, encode_mapping
from blockmgr.weights.search import newest

log = logging.getLogger(__name__)

_GRACE_SECONDS = 30  # The server's own deadline passes first, and its error says more than ours would.


@entry_point
def refit(
    server: str | Iterable[str],
    registry: str | os.PathLike[str],
    *,
    model: str,
    version: int | str | None = None,
    partial: bool = False,
    mapping: Mapping[str, Source | str] | None = None,
    skip: Iterable[str] = (),
    running: Literal["finish", "continue"] = "finish",
    staging: Literal["host", "device", "in_place"] = "host",
    timeout: float = 600,
    api_key: str | None = None,
) -> int | str | dict[str, int | str]:
    """Make the vLLM server at this URL load `version` of `model`, or else a newer one than it has. Returns the version.

    With a list of URLs, all of them load `version`, or else the newest, at once, and the result has each one's version.
    If some fail, the others are still refitted, and a FleetRefitError then reports on each.

    A server goes on serving while it waits for the version and fetches it. Its `running` requests then "finish" on the
    old weights, or "continue" on the new ones, and new requests wait while it installs. With `partial`, layers that
    were not published keep their values. `mapping` gives the published tensor for a name in the server's checkpoint,
    and `skip` names published tensors, or patterns of them, that the server leaves out. Each rank keeps its share of
    the version in "host" or "device" `staging`; "in_place" needs none, but reads during the pause. An adapter that was
    published alone is served as the LoRA `model`.
    `timeout` is for each step. After a RefitError a server has its old weights, unless the error says otherwise.
    """
    urls: list[Any] = list(server) if isinstance(server, Iterable) and not isinstance(server, str | bytes) else [server]
    if not urls:
        raise ConfigError("the list of servers is empty; give one URL or more")
    if running not in ("finish", "continue"):
        raise ConfigError(f'running is {running!r:.80}; give "finish" or "continue"')
    version, timeout = None if version is None else checked_version(version), seconds(timeout)
    clients = [ServerClient(url, api_key, timeout + _GRACE_SECONDS) for url in urls]
    info = {"model": model, "partial": partial, "staging": staging, "timeout": timeout}
    if mapping is not None:
        info["mapping"] = encode_mapping(mapping)
    if skip:
        info["skip"] = [skip] if isinstance(skip, str) else list(skip)
    directory = ModelDirectory(registry, model)
    # The server has another working directory.
    info["registry"] = absolute(registry)

    def fetch(client: ServerClient, ticket: str) -> tickets.FetchStatus:
        client.call("init_weight_transfer_engine", init_info=info | {"version": version, "ticket": ticket})
        try:
            return tickets.fetched(directory.registry, ticket, timeout + _GRACE_SECONDS)
        except RefitError as error:
            raise RefitError(f"{client.url}: {error}") from None

    with directory.registry:
        if version is None and not isinstance(server, str):
            version = _newest(directory, timeout)
        turn = functools.partial(tickets.turn, directory.registry, timeout=timeout)
        ended = _on_all({client.url: client for client in clients}, fetch, turn, model, running == "finish")
    if isinstance(server, str):
        return ended[clients[0].url].result()
    return _report({url: ended[client.url] for url, client in zip(urls, clients, strict=True)})


def _newest(directory: ModelDirectory, timeout: float) -> Version:
    offer = directory.registry.wait_until(lambda: newest(directory), prefix=directory.head_name, timeout=timeout)
    if offer is None:
        raise RefitError(f"nobody published {directory.model!r} at {directory.registry.url} within {timeout:g} s")
    return offer.version


def _on_all(
    clients: dict[str, ServerClient],
    fetch: Callable[[ServerClient, str], tickets.FetchStatus],
    turn: Callable[[str, str], AbstractContextManager[None]],
    model: str,
    drain: bool,
) -> dict[str, Future[Version]]:
    """Each server has a thread, so that none waits for another."""
    ended = {url: Future[Version]() for url in clients}
    installing, stopped = {url: threading.Lock() for url in clients}, threading.Event()

    def work(url: str) -> None:
        try:
            version, _, path = fetch(clients[url], ticket := secrets.token_hex(8))
            assert version is not None
            adapter = None if path is None else {"lora_name": model, "lora_path": path, "load_inplace": True}
            with turn(url, ticket), installing[url]:
                if not stopped.is_set():
                    _install(clients[url], ticket, version, adapter, drain)
            ended[url].set_result(version)
        except Exception as error:
            ended[url].set_exception(error)

    try:
        for url in clients:
            start_thread("refit", work, url)
        interruptible(wait, ended.values())
    finally:  # Ctrl-C must not leave a server paused, or in the middle of an update.
        stopped.set()
        for lock in installing.values():
            with lock:
                pass
    return ended


def _report(ended: dict[str, Future[Version]]) -> dict[str, Version]:
    errors = {url: error for url, end in ended.items() if isinstance(error := end.exception(), Exception)}
    versions = {url: end.result() for url, end in ended.items() if url not in errors}
    if errors:
        lines = [str(error) if url.rstrip("/") in str(error) else f"{url}: {error}" for url, error in errors.items()]
        summary = f"{len(errors)} of {len(ended)} servers failed to refit:"
        raise FleetRefitError("\n  ".join([summary, *lines]), versions, errors)
    return versions


def _install(client: ServerClient, ticket: str, version: Version, adapter: dict[str, Any] | None, drain: bool) -> None:
    # A server that its user has paused may be asleep, and would run on memory that it does not have.
    resume = not client.call("is_paused", "GET")["is_paused"]
    client.outcome, start = ". It keeps its weights", time.perf_counter()
    try:
        if resume and drain:
            # This lets running requests finish and queues new ones. /pause?mode=wait would answer those with 503.
            client.call("sleep?level=0&mode=wait")
        client.call("pause?mode=keep&clear_cache=true")
        client.call("start_weight_update")
        try:
            client.call("update_weights", update_info={"ticket": ticket})
        except RefitError as error:
            if client.answered and tickets.HALF_WRITTEN not in str(error):
                raise
            resume, why = False, str(error).removesuffix(client.outcome)
            raise RefitError(f"{why}. It is left paused: refit all of it again, then POST /resume") from None
        client.outcome = ". It has the new weights, and may still be paused"
        client.call("finish_weight_update", **{} if adapter else {"weight_version": str(version)})
        if adapter:
            client.outcome = ". It does not serve the new adapter"
            client.call(LOAD_ADAPTER, **adapter)
    finally:
        if resume:
            client.call("wake_up?tags=scheduling")
    log.info("%(url)s was paused for %(seconds).3f s", {"url": client.url, "seconds": time.perf_counter() - start})
