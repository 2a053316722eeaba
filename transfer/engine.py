"""The transfer engine: validate, route, plan, run, verify."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from blockmgr import driver
from blockmgr.errors import BlockIdError, ConfigError, LayoutError, StorageError, UnavailableError
from blockmgr.layouts import device
from blockmgr.layouts.config import LayoutConfig
from blockmgr.layouts.file import BlockFile
from blockmgr.layouts.geometry import Geometry
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.runtime.entry import entry_point, shortage
from blockmgr.runtime.handle import TransferHandle, finished, seconds, withdraw
from blockmgr.sizes import parse_size
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.backends.registry import BACKENDS, Hop, serving
from blockmgr.transfer.capabilities import Capabilities, probe
from blockmgr.transfer.deadlines import deadline_for
from blockmgr.transfer.digests import BlockDigests, Digest
from blockmgr.transfer.job import Job, TransferResult
from blockmgr.transfer.plan import Mode, Parts, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import (
    BlockIds,
    Layers,
    Request,
    block_ids,
    expected_parts,
    may_share_bytes,
    narrow,
    refuse_overlap,
    shared_region,
)
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.route import Route

if TYPE_CHECKING:
    from blockmgr.transfer.backends.ucx import Peers, PeerService

_INLINE_BYTES = 1 << 20  # A smaller host copy is over before a worker would have woken.
_MIN_STAGING_BYTES = 64 << 10
_MAX_PAIRINGS = 1024


class _Pairing(NamedTuple):
    """What is the same for every copy between two layouts."""

    region: Region
    backend: Backend
    route: Route
    may_overlap: bool
    on_host: bool


class TransferEngine:
    """Copies blocks between any two layouts. Many threads may submit at once; separate copies are not ordered.

    `staging_bytes` bounds the engine's own memory. `threads` bounds one host copy. `require` names NIXL backends
    (POSIX, UCX, GDS) whose absence is an error now, not at the first copy that needs them. `net_device` is where peers
    are reached. `capabilities` replaces this machine's probe.
    """

    @entry_point
    def __init__(
        self,
        *,
        staging_bytes: int | str = 256 << 20,
        threads: int | None = None,
        require: Iterable[str] | None = None,
        net_device: str | None = None,
        capabilities: Capabilities | None = None,
    ) -> None:
        staging = parse_size(staging_bytes, "staging_bytes")
        if staging < _MIN_STAGING_BYTES:
            raise ConfigError(f"staging_bytes is {staging_bytes!r}; it must be at least 64 KiB")
        if threads is not None and (type(threads) is not int or threads < 1):
            raise ConfigError(f"threads is {threads!r}; pass a whole number, 1 or more")
        self._resources = Resources(capabilities or probe(trials=False), staging, threads, net_device)
        self._pairings: dict[tuple[Geometry, Geometry], _Pairing] = {}
        self._finalizer = weakref.finalize(self, self._resources.close, cancel=True)
        self._finalizer.atexit = False
        rows = [row.name for row in self.capabilities.backends]
        for name in (str(name).upper() for name in ([require] if isinstance(require, str) else require or ())):
            if name not in rows:
                raise ConfigError(f"{name!r} is not a backend; choose from {', '.join(rows)}")
            if why := self.capabilities.why_not(name):
                raise UnavailableError(f"the required NIXL backend {name} cannot run: {why}")
            self._resources.backend(BACKENDS[name].backend).warmup(())

    @property
    def capabilities(self) -> Capabilities:
        """The probe's record by which this engine chooses routes."""
        return self._resources.capabilities

    @property
    @entry_point
    def peers(self) -> Peers:
        """This engine's exports and connections. The first use starts NIXL's UCX backend."""
        from blockmgr.transfer.backends.ucx import Peers

        return Peers(self._peer_service())

    def _peer_service(self) -> PeerService:
        from blockmgr.transfer.backends.ucx import PeerService

        self._resources.check_open()
        return self._resources.backend(PeerService)

    def _serving(self, *layouts: PhysicalLayout) -> Iterator[Backend]:
        for registration in serving(*(layout._storage.backend for layout in layouts)):
            yield self._resources.backend(registration.backend)

    def copy(
        self,
        src: PhysicalLayout,
        src_ids: BlockIds,
        dst: PhysicalLayout,
        dst_ids: BlockIds,
        *,
        expect: Sequence[Digest] | None = None,
        layers: Layers | None = None,
        timeout: float | None = None,
        stream: Any = None,
        verify: bool = True,
        by_layer: bool = False,
        background: bool = False,
        _tags: Parts | None = None,
    ) -> TransferHandle[TransferResult]:
        """Start copying block `src_ids[i]` to block `dst_ids[i]`: the layers and heads that both layouts hold.

        `expect` gives each block's digest. `layers` narrows the copy to a range. `timeout` is by default a minute plus
        a second for each 20 MB. With a GPU, the copy starts after the work queued on `stream` (the current one).
        `verify=False` skips digests. `by_layer` finishes earlier layers first, for `wait_layer`. `background` gives way
        to other copies.
        """
        # No entry point, since a small copy takes no lock and is over before the signal handlers could be swapped.
        self._resources.check_open()
        if not (isinstance(src, PhysicalLayout) and isinstance(dst, PhysicalLayout)):
            kinds = f"{type(src).__name__} and {type(dst).__name__}"
            raise LayoutError(f"a copy is between two layouts, not {kinds}; end a builder with .build()")
        src._check_usable()
        dst._check_usable()
        pairing = self._pairings.get((src._geometry, dst._geometry)) or self._pair(src, dst)
        sources = block_ids(src_ids, src.config.num_blocks, "source")
        targets = block_ids(dst_ids, dst.config.num_blocks, "destination", unique=True)
        if len(sources) != len(targets):
            raise BlockIdError(f"{len(sources)} source ids and {len(targets)} destination ids; they go in pairs")
        region = pairing.region if layers is None else narrow(pairing.region, layers)
        by_layer = by_layer and dst.kind is not Kind.DISK  # A file's layers are sealed together.
        request = Request(src, sources, dst, targets, region, None, bool(verify), stream, background, by_layer, _tags)
        if expect is not None:
            if not verify:
                raise ConfigError("expect= cannot be checked with verify=False; leave one of them out")
            request.expect = expected_parts(expect, len(sources), region)
            request.by_layer = by_layer and request.expect.ndim == 4  # A sum vouches for no layer alone.
        if pairing.may_overlap:
            refuse_overlap(request)
        # A GPU may be at work on page-locked memory too.
        if stream is not None and src.device is dst.device is None and (src.page_locked or dst.page_locked):
            device.synchronize(driver.active().runtime.current_device(), stream)
        nbytes = request.nbytes
        limit = deadline_for(nbytes) if timeout is None else seconds(timeout)
        if pairing.on_host and 0 < nbytes <= _INLINE_BYTES:
            try:
                return self._copy_now(request, pairing.route, nbytes)
            except MemoryError as error:
                raise shortage(error) or error from error
        return self._start(request, pairing, limit)

    @entry_point
    def _pair(self, src: PhysicalLayout, dst: PhysicalLayout) -> _Pairing:
        region = shared_region(src, dst)
        if isinstance(dst._storage, BlockFile) and dst._storage.read_only:
            raise StorageError(f"{dst._storage.path!r} was opened for reading only")
        backend, way = next((each, way) for each in self._serving(src, dst) if (way := each.route(src, dst)))
        if len(self._pairings) >= _MAX_PAIRINGS:
            self._pairings.clear()
        pairing = _Pairing(region, backend, way, may_share_bytes(src, dst), way.hops == (Hop.HOST_COPY,))
        self._pairings[src._geometry, dst._geometry] = pairing
        return pairing

    @entry_point(undo=withdraw)
    def _start(self, request: Request, pairing: _Pairing, timeout: float) -> TransferHandle[TransferResult]:
        job = Job(request, pairing.route)
        handle = TransferHandle(job.completion)
        self._resources.admit(job, timeout)
        # An engine that its owner dropped lives until its transfers end.
        job.completion.when(handle.done, lambda: self)
        job.run(self._dispatch, job, pairing.backend)
        return handle

    def _dispatch(self, job: Job, backend: Backend) -> None:
        if job.whole.blocks:
            if Kind.DEVICE in (job.request.src.kind, job.request.dst.kind):
                self._resources.cuda.begin(job)
            backend.submit(job)

    def _copy_now(self, request: Request, way: Route, nbytes: int) -> TransferHandle[TransferResult]:
        region, expect = request.region, request.expect
        mode = Mode.COPY_AND_DIGEST if request.verify else Mode.COPY
        plan = plan_blocks(request.src._geometry, request.dst._geometry, region, mode)
        flat = self._resources.host.run(plan, request.src_ids, request.dst_ids)
        parts = flat.reshape(-1, len(region.layers), len(region.heads), 2)
        if expect is None or expect.tobytes() == flat.tobytes():
            return finished(TransferResult(BlockDigests(parts, region), expect is not None, nbytes, way), region.layers)
        job = Job(request, way)
        job.run(job.deliver, job.whole, flat)
        return TransferHandle(job.completion)

    @entry_point
    def export(self, layout: PhysicalLayout) -> bytes:
        """A blob with which another process can `attach` this layout. `peers` has leases, notices and revoking."""
        return self._peer_service().export(layout)

    @entry_point
    def attach(self, blob: bytes, *, like: PhysicalLayout | LayoutConfig | None = None) -> PhysicalLayout:
        """A peer's layout, to copy to or from. One that cannot match `like` is refused now."""
        return self._peer_service().attach(blob, like=like)

    @entry_point
    def warmup(self, *layouts: PhysicalLayout) -> None:
        """Compile and register now what copies between these layouts need: before serving, or a CUDA graph capture.

        Once the engine has peers, that includes registering the layouts with its RDMA adapter.
        """
        self._resources.check_open()
        if not all(isinstance(layout, PhysicalLayout) for layout in layouts):
            raise LayoutError("warmup takes layouts, each as an argument of its own")
        for backend in dict.fromkeys([*self._serving(*layouts), *self._resources.started("UCX")]):
            backend.warmup(layouts)

    @entry_point(closes=True)
    def close(self, *, cancel: bool = False) -> None:
        """Wait for the copies in flight, each at most to its deadline, or cancel them; then stop every thread."""
        self._resources.close(cancel=cancel)
        self._finalizer.detach()

    def __enter__(self) -> TransferEngine:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=error_type is not None)


def resources_of(engine: TransferEngine) -> Resources:
    """For the parts of blockmgr that move more than blocks."""
    return engine._resources
