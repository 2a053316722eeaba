"""vLLM's weight-update interface, fed by a trainer's `Publisher`."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, fields
from typing import Any

from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from blockmgr.cache.description import private_name
from blockmgr.errors import BlockmgrError, ConfigError, RefitError
from blockmgr.integrations.options import check_names
from blockmgr.integrations.vllm import tickets
from blockmgr.integrations.vllm.reload.served import ServedModel
from blockmgr.integrations.vllm.worker import LIVE
from blockmgr.registry import Registry
from blockmgr.runtime.handle import seconds
from blockmgr.runtime.threads import start_thread
from blockmgr.weights import Receiver
from blockmgr.weights.discovery import Version
from blockmgr.weights.receive.mapping import decode_mapping
from blockmgr.weights.state import Staging, checked_staging

_COMMIT_SECONDS = 600.0  # For the slowest rank's loader, however short a wait for a version was asked for.


@dataclass
class InitInfo(WeightTransferInitInfo):
    """What `init_info` may hold. With a `ticket`, the fetch starts at once, and is reported under that name."""

    registry: str = ""
    model: str = ""
    version: int | str | None = None
    partial: bool = False
    mapping: dict[str, Any] | None = None
    skip: list[str] | None = None
    staging: Staging = "host"
    timeout: float = 600
    ticket: str = ""


class WeightReceiver(WeightTransferEngine):
    """vLLM's weight transfer engine on one rank. It owns a `Receiver`, and vLLM calls it on the worker's thread.

    `init_transfer_engine` starts to fetch and verify a version while the engine serves; `update_weights` installs it.
    """

    init_info_cls = InitInfo
    update_info_cls = WeightTransferUpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._info = InitInfo()
        self._receiver: Receiver | None = None
        self._served: ServedModel
        self._fetch: Future[object] | None = None
        self._last_fetch: Future[object] | None = None
        self._abandoned = threading.Event()
        self._ticket = contextlib.ExitStack()  # Holds the registry entry of the fetch's progress.
        self._group = get_world_group().cpu_group
        self.half_written = self._knows_weights = False
        self.version: int | str | None = None

    @staticmethod
    def parse_init_info(init_dict: dict[str, Any], where: str = "init_info") -> InitInfo:
        check_names(init_dict, [field.name for field in fields(InitInfo)], where)
        info = InitInfo(**init_dict)
        if not info.registry or not info.model:
            raise ConfigError(f"{where} needs registry and model, the same as the trainer's Publisher was given")
        checked_staging(info.staging)
        if not isinstance(info.ticket, str) or not isinstance(info.partial, bool):
            raise ConfigError(f"ticket is {info.ticket!r:.80} and partial {info.partial!r:.80}; give text and a bool")
        seconds(info.timeout)
        return info

    def init_transfer_engine(self, info: InitInfo) -> None:
        settings = ("registry", "model", "mapping", "skip", "staging")
        moved = any(getattr(info, name) != getattr(self._info, name) for name in settings)
        mapping = decode_mapping(info.mapping or {})
        if self._receiver is None or moved:
            self.shutdown()
            self._knows_weights = False
            self._served = ServedModel(self.model, self.vllm_config, self.device, info.model, mapping, info.staging)
            self._receiver = Receiver(
                info.registry,
                model=info.model,
                loader=self._served,  # type: ignore[arg-type]
                skip=info.skip or (),
                staging=info.staging,
                group=self._group,
                timeout=max(info.timeout, _COMMIT_SECONDS),
                follow=False,
            )
        # The Receiver outlives a fetch that failed or was left behind, since it may have a version's only copy.
        self._abandoned.set()
        self._receiver._interrupt()
        self._ticket.close()
        self._info, self._abandoned, self._fetch = info, threading.Event(), None
        if info.ticket:
            registry = self._ticket.enter_context(Registry(info.registry))
            self._fetch = self._last_fetch = _prefetch(self._prepare(self._receiver), self._served, registry, info)

    def _prepare(self, receiver: Receiver) -> Callable[[], Version]:
        """The next fetch, for any thread. It follows the last one, so that all ranks make them in one order."""
        info, abandoned, earlier = self._info, self._abandoned, self._last_fetch

        def prepare() -> Version:
            wait([earlier] if earlier else [])
            receiver._abandon_with(abandoned)
            return receiver.prepare(info.timeout, version=info.version, partial=info.partial).version

        return prepare

    def start_weight_update(self) -> None:
        """Nothing is touched before `update_weights`."""

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        if self._receiver is None:
            raise ConfigError("call init_weight_transfer_engine first, with the registry and model of the Publisher")
        check_names(update_info or {}, ["ticket"], "update_info")
        if update_info and (self._fetch is None or update_info["ticket"] != self._info.ticket):
            raise RefitError(tickets.REPLACED)
        if self.half_written and self._info.partial:
            raise RefitError("a partial update cannot mend them; publish the whole model, and refit without partial")
        fetch, self._fetch = self._fetch, None
        if fetch is None:
            self._prepare(self._receiver)()
        else:
            with self._ticket:
                fetch.result()
        self._served.writing = False
        try:
            update = self._receiver.commit()
            if self._served.adapter_path is not None:
                return
            # A Receiver gives a random name to what lies beneath a partial update, unless it has installed that itself.
            self._knows_weights |= not self._info.partial
            name = update.identity if self._knows_weights else private_name(update.identity)
            for connector in LIVE:  # New weights under the old name must not serve either.
                connector.set_weights(name, partial=self._info.partial)
        except BaseException:
            self.half_written |= self._served.writing
            raise
        self.half_written, self.version = False, update.version

    update_weights = receive_weights  # vLLM's own needs an accelerator.

    def finish_weight_update(self) -> None:
        """`update_weights` has left nothing to do."""

    def shutdown(self) -> None:
        receiver, self._receiver, self._fetch, self._last_fetch = self._receiver, None, None, None
        with self._ticket:
            if receiver is not None:
                receiver.close()


def _prefetch(
    prepare: Callable[[], Version], served: ServedModel, registry: Registry, info: InitInfo
) -> Future[object]:
    """Run `prepare` on a thread, and report its progress under the ticket for as long as `registry` is open."""
    name = tickets.prefix(info.ticket) + secrets.token_hex(8)
    ended: Future[object] = Future()

    def fetch() -> None:
        try:
            status = tickets.FetchStatus(prepare(), adapter=served.adapter_path)
            ended.set_result(None)
        except Exception as error:
            status = tickets.FetchStatus(error=f"{type(error).__name__}: {error}")
            ended.set_exception(error)
        with contextlib.suppress(BlockmgrError):  # Whoever waits for the entry has a deadline.
            registry.keep(name, tickets.encode(status))

    registry.keep(name, tickets.encode(tickets.FetchStatus()))
    start_thread("refit", fetch)
    return ended
