"""The trainer's end of a refit."""

from __future__ import annotations

import logging
import os
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn import Module

from blockmgr import env
from blockmgr.errors import (
    BlockmgrError,
    ClosedError,
    ConfigError,
    PeerError,
    RefitError,
    RegistryError,
    TransferTimeoutError,
)
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.forks import cached_property
from blockmgr.runtime.handle import seconds
from blockmgr.runtime.signals import locked
from blockmgr.runtime.threads import start_thread
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.weights import delta
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.casts import is_wide_float
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.discovery import Head, ModelDirectory, Version, checked_version, read_catalog, signed
from blockmgr.weights.publish.last_version import LastVersion
from blockmgr.weights.publish.models import read_weights
from blockmgr.weights.publish.server import ShardServer
from blockmgr.weights.publish.staging import StagedShards
from blockmgr.weights.state import LocalTensor, Staging, StateDict, checked_staging, mesh_ranks
from blockmgr.weights.table import Rendezvous, ShardTable

log = logging.getLogger(__name__)

_LINGER_SECONDS = 10.0  # How long a closing rank stays to learn whether the others close too.


@dataclass(frozen=True)
class Manifest:
    """The structure of what one rank publishes, which is the same for every version."""

    tensor_count: int
    """The names in the state dict."""
    nbytes: int
    """This rank's bytes in the wire dtype. Those of tied tensors count once."""
    transport: str
    """What carries the bytes between machines: "NIXL"."""
    rendezvous: Rendezvous = field(repr=False)
    """How readers reach this rank. Its table has no digests."""


@dataclass(frozen=True, eq=False)
class Publication:
    """One version on one rank."""

    version: Version
    """As given to `publish`."""
    manifest: Manifest
    """The same object for every version."""
    ready: threading.Event = field(repr=False)
    """Set once the digests and deltas that known receivers need are worked out. Nobody has to wait for it."""
    _digests: bytes | None = field(repr=False)

    @cached_property
    def table(self) -> ShardTable:
        """This rank's shards, with this version's digests."""
        return signed(self.manifest.rendezvous.table, self._digests)


class Publisher:
    """Offers a trainer's weights to receivers. Every rank of the trainer makes one, and makes the same calls on it.

    `staging` is where shards are served from: the tensors themselves ("in_place"), a copy on their "device", or a copy
    in pinned "host" memory. The copies cast floating-point tensors to `dtype`. With the "delta" `payload`, a receiver
    that holds the version before reads only a compressed difference. `group` is the trainer's process group: by default
    the ranks of the tensors' device mesh, or else all ranks. `timeout` bounds each wait for another process. `engine`
    is a TransferEngine to use in place of one of its own. A PEFT model is published with its adapters merged in, or
    with `adapter` as its active adapter alone.

    It owns the staged shards, and serves them on the transfer engine's threads. Any thread may call it.
    """

    @entry_point
    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        model: str,
        staging: Staging = "device",
        payload: Literal["full", "delta"] = "full",
        dtype: torch.dtype | None = None,
        group: dist.ProcessGroup | None = None,
        engine: TransferEngine | None = None,
        timeout: float = 60.0,
        adapter: bool = False,
    ) -> None:
        self.staging: Staging = checked_staging(staging)
        """The staging mode. Once tensors are bound, `publish` refuses another."""
        if payload not in ("full", "delta"):
            raise ConfigError(f"payload is {payload!r:.80}; choose 'full' or 'delta'")
        if payload == "delta":
            delta.codec()
        if dtype is not None and not (isinstance(dtype, torch.dtype) and is_wide_float(dtype)):
            raise ConfigError(f"dtype is {dtype!r:.80}; pass a torch float type of 16 bits or more, such as bfloat16")
        self._payload, self._dtype, self._group, self._timeout = payload, dtype, group, seconds(timeout)
        self._adapter = adapter
        self._agreement: RankAgreement | None = None
        self._server: ShardServer | None = None
        self._catalog: Catalog | None = None
        self._latest: LastVersion | None = None
        self._owns_engine = engine is None
        self._serial = self._published = 0
        self._lock, self._closed = threading.RLock(), False
        with ExitStack() as stack:
            self._directory = ModelDirectory(url, model)
            stack.enter_context(self._directory.registry)
            self._directory.forget_history()
            self._engine = engine or stack.enter_context(TransferEngine())
            self._peers = service_of(self._engine.peers)
            self._resources = stack.pop_all()

    @entry_point
    def bind(self, state_dict: StateDict | Module) -> str:
        """Allocate and register memory for these tensors now, not at the first `publish`. Returns this rank's slot."""
        with locked(self._lock):
            self._check_open()
            agreement = self._join(state_dict)
            self._bind(agreement, state_dict)
            return agreement.slot

    @entry_point
    def publish(self, state_dict: StateDict | Module, *, version: Version) -> Publication:
        """Make these weights the newest version. It returns when every rank has, or raises the same error on all.

        Pass a state dict, or the model as it is trained, inside any of torch's wrappers. It first waits for receivers
        that are in the middle of reading the version before.
        """
        with locked(self._lock):
            self._check_open()
            agreement = self._join(state_dict)
            entries: dict[str, LocalTensor] = {}

            def propose() -> tuple[Version, bool]:
                entries.update(self._bind(agreement, state_dict))
                assert self._server is not None
                self._server.stage.check_values(entries)
                return checked_version(version), env.WEIGHT_DIGESTS.switch(True)

            try:
                serial, version, digests = agreement.agree("publish", propose, self._admit)
            except Exception:
                if not self._published:  # Nothing is settled until all ranks have accepted it.
                    self._catalog = None
                    if entries:
                        self._unbind()
                raise
            server, key, packed, self._latest = self._server, f"{agreement.name}.{serial}", None, None
            assert server is not None

            def stage() -> bytes | None:
                nonlocal packed
                packed = server.renew(key, entries, digests, self._timeout / 2)
                return packed

            agreement.agree("publish, after staging,", stage, partial(self._announce, version))
            self._latest = LastVersion(key, version, self._directory, agreement, self._engine)
            self._published += 1
            return Publication(version, self._manifest, server.warm(), packed)

    @entry_point
    def wait_for_readers(self, *, at_least: int = 0, timeout: float | None = None) -> int:
        """Wait until every open Receiver, and `at_least` so many, has fetched the newest version. Returns how many."""
        limit = self._timeout if timeout is None else seconds(timeout)
        if type(at_least) is not int or at_least < 0:
            raise ConfigError(f"at_least is {at_least!r:.80}; pass a number of receivers, counting every rank")
        with locked(self._lock):
            self._check_open()
            if self._latest is None or self._server is None:
                raise RefitError("no version is on offer; call publish first")
            key, version, server = self._latest.key, self._latest.version, self._server
        done, behind = 0, list[str]()

        def all_done() -> bool:
            nonlocal done, behind
            readers = self._directory.readers()
            done = sum(reader.has == key for reader in readers)
            behind = sorted(reader.label for reader in readers if reader.awaits(key, version))
            return not behind and done >= at_least

        if not self._directory.registry.wait_until(all_done, prefix=self._directory.readers_prefix, timeout=limit):
            who = f"{', '.join(behind[:8])} did not fetch it" if behind else f"only {done} of {at_least} fetched it"
            raise TransferTimeoutError(f"version {version!r} still has readers to wait for after {limit:g} s: {who}")
        server.moved_on = True
        return done

    @entry_point(closes=True)
    def close(self) -> None:
        """Let receivers that are waiting or reading finish, then withdraw the weights.

        If other ranks are still open, or an open receiver lacks the last version, a thread goes on serving the staged
        copy until that has changed, and the process does not exit before then, unless an exception ends it.

        Raises RefitError ("uneven shards") if another rank publishes again instead of closing.
        """
        self._close(failed=False)

    def __enter__(self) -> Publisher:
        return self

    @entry_point(closes=True)
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        self._close(failed=kind is not None and not _is_clean_exit(error))

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("this Publisher is closed")
        resources_of(self._engine).check_open()  # Or it would announce a version that nobody can read.

    def _join(self, state_dict: object) -> RankAgreement:
        if self._agreement is None:
            ranks = mesh_ranks(state_dict)
            self._agreement = RankAgreement(self._directory, "publisher", self._group, ranks, lambda: self._timeout)
        return self._agreement

    def _bind(self, agreement: RankAgreement, state_dict: StateDict | Module) -> dict[str, LocalTensor]:
        entries = read_weights(state_dict, self._dtype, adapter=self._adapter)
        if len(agreement.slots) == 1 and not dist.is_initialized():
            for name, entry in entries.items():
                if entry.tensor.shape != entry.full_shape:
                    raise RefitError(f"{name!r} is a shard, but there is no distributed process group; pass group=")
        if self._server is not None:
            self._server.stage.check(entries, self.staging)
            return entries
        directory, peers, run = self._directory, self._peers, agreement.name
        stage = StagedShards(entries, checked_staging(self.staging), self._dtype)
        self._server = ShardServer(peers, stage, run, agreement.slot, deltas=self._payload == "delta")
        try:
            rendezvous = Rendezvous(peers.name, peers.metadata, peers.endpoint, self._server.table)
            self._manifest = Manifest(len(entries), stage.nbytes, "NIXL", rendezvous)
            directory.registry.keep(directory.table_name(run, agreement.position), rendezvous.encode())
        except BaseException:
            self._unbind()
            raise
        return entries

    def _unbind(self) -> None:
        server, self._server, self._catalog = self._server, None, None
        if server is not None:
            server.close()

    def _admit(self, proposals: list[Any]) -> tuple[int, Version, bool]:
        """On the first rank: may this version be staged?"""
        assert self._agreement is not None
        versions, switches = zip(*proposals, strict=True)
        self._agreement.same(versions, "the version")
        self._agreement.same(switches, env.WEIGHT_DIGESTS.name)
        if self._catalog is None:
            slots = self._agreement.slots
            self._catalog, _ = read_catalog(self._directory.tables(self._agreement.name, slots), slots)
        self._serial += 1
        return self._serial, versions[0], switches[0]

    def _announce(self, version: Version, digests: list[bytes | None]) -> None:
        """On the first rank: every rank has staged, so the version becomes visible."""
        assert self._agreement is not None and self._catalog is not None
        run, slots = self._agreement.name, self._agreement.slots
        head = Head(run, self._serial, version, slots, digests, self._payload == "delta")
        if (parts := head.shard_digests) is not None:
            self._catalog.check_replicas(parts)
        self._directory.announce(head)

    def _close(self, *, failed: bool) -> None:
        with locked(self._lock), ExitStack() as stack:
            if self._closed:
                return
            self._closed = True
            stack.enter_context(self._resources)
            stack.callback(self._unbind)
            try:
                self._leave(failed)
                if failed or (last := self._latest) is None or (server := self._server) is None:
                    return
                last.wait_for_fetches(self._timeout)
                if self.staging == "in_place" or not last.is_needed():
                    server.withdraw(self._timeout)
                else:
                    log.info("version %r stays on offer for other ranks or receivers", last.version)
                    # From a `finally`, the other ranks may be in a collective that only this one's exit will end.
                    is_failing = (raised := sys.exc_info()[1]) is not None and not _is_clean_exit(raised)
                    start_thread("weights-last", self._serve_on, last, server, daemon=is_failing)
                    stack.pop_all()
            except (RegistryError, PeerError) as error:
                log.warning("the Publisher closes without telling its peers: %s", error)

    def _leave(self, failed: bool) -> None:
        agreement, count = self._join(None), f"{self._published} publication{'s' * (self._published != 1)}"
        if failed:
            agreement.leave(f"{agreement.slot} stopped with an error after {count}; see its log", 0)
            return
        # A version is lost with any one rank. After `close`, the caller may free its tensors or close its engine.
        can_serve_on = self._owns_engine and self.staging != "in_place"
        linger = min(self._timeout, _LINGER_SECONDS) if can_serve_on else self._timeout
        agreement.leave(
            f"uneven shards: {agreement.slot} closed after {count} while other ranks went on; give every rank the "
            "same number of steps",
            linger if self._published else 0,
        )

    def _serve_on(self, last: LastVersion, server: ShardServer) -> None:
        with self._resources, ExitStack() as stack, suppress(BlockmgrError):
            stack.callback(self._unbind)
            last.wait_while_needed(self._timeout)
            server.withdraw(self._timeout)


def _is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and not error.code
