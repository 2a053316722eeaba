"""A shape together with the storage that holds it, and the steps that build one. Each step offers only the next."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from torch import Tensor

from blockmgr.errors import ClosedError, LayoutError
from blockmgr.layouts import device as gpu
from blockmgr.layouts.config import LayoutConfig, axis_sizes
from blockmgr.layouts.file import BlockFile, StrPath
from blockmgr.layouts.geometry import Geometry
from blockmgr.layouts.memory import allocate_host
from blockmgr.layouts.order import LAYER_ORDER, WHOLE_ORDER, Order, logical_view, parse_order
from blockmgr.layouts.storage import Kind, MemoryStorage, Storage
from blockmgr.runtime.entry import entry_point


class PhysicalLayout:
    """Blocks in memory, on disk or at a peer. `PhysicalLayout.builder` and `TransferEngine.attach` make them."""

    def __init__(self, geometry: Geometry, storage: Storage, wrapped: Sequence[Tensor] = ()) -> None:
        self.config: LayoutConfig = geometry.config
        """The shape of the blocks, and their number."""
        self.kind: Kind = storage.kind
        """Where the blocks are."""
        self._geometry = geometry
        self._storage = storage
        self.device: int | None = storage.device if isinstance(storage, MemoryStorage) else None
        """The index of the GPU that holds them, if one does."""
        # The caller's own tensors, if there are any: views of ours would not show that they were given other memory.
        views = wrapped or (storage.views if isinstance(storage, MemoryStorage) else ())
        self._anchors = tuple({view.untyped_storage().data_ptr(): view for view in views}.values())
        self._addresses = tuple(map(Tensor.data_ptr, self._anchors))
        self._only_in = os.getpid() if self.page_locked or self.device is not None else None

    @staticmethod
    def builder(config: LayoutConfig) -> NeedsShape:
        """Start a layout: choose its axis order, then its storage, then `build`."""
        return NeedsShape(config)

    @property
    def page_locked(self) -> bool:
        """Whether a GPU can reach this host memory directly. Where pinned memory is not, `repr` says why."""
        return isinstance(self._storage, MemoryStorage) and self._storage.page_locked

    def view(self, layer: int) -> Tensor:
        """A view [block, outer, page, head, dim] of one layer, numbered as in the whole model."""
        if not isinstance(self._storage, MemoryStorage):
            raise LayoutError(f"a {self.kind} layout has no tensors; copy its blocks to a layout in memory")
        self._check_process()
        held = self.config.layers
        if layer not in held:
            raise LayoutError(f"layer {layer!r} is not in this layout, which holds {held.start} to {held.stop - 1}")
        return self._storage.views[held.index(layer)]

    def _check_usable(self) -> None:
        """Kernels are given bare addresses, which must still be those of the tensors."""
        if tuple(map(Tensor.data_ptr, self._anchors)) != self._addresses:
            raise LayoutError("a layout's memory was moved, freed or replaced, as by share_memory_; wrap it again")
        if isinstance(self._storage, BlockFile):
            self._storage.check_open()
        self._check_process()

    def _check_process(self) -> None:
        if self._only_in is not None and self._only_in != os.getpid():
            raise ClosedError("GPU and page-locked memory do not survive a fork; build the layout in this process")

    def __reduce__(self) -> NoReturn:
        raise LayoutError("a layout cannot be copied or pickled; another process reaches it through engine.export")

    def flush(self) -> None:
        """Make the finished copies to a disk layout survive a power cut."""
        if isinstance(self._storage, BlockFile):
            self._storage.flush()

    def close(self) -> None:
        """Close a disk layout's file now, not when the layout is collected. The file is kept."""
        if isinstance(self._storage, BlockFile):
            self._storage.close()

    def __repr__(self) -> str:
        config = self.config
        return f"<PhysicalLayout: {config.num_blocks} blocks of {config.block_bytes:,} bytes in {self._storage.note}>"


@dataclass(frozen=True)
class NeedsShape:
    """A layout that is waiting for its axis order."""

    _config: LayoutConfig

    def __post_init__(self) -> None:
        if not isinstance(self._config, LayoutConfig):
            raise LayoutError(f"a layout is built from a LayoutConfig, not a {type(self._config).__name__}")

    def fully_contiguous(self, order: str = WHOLE_ORDER) -> NeedsMemory:
        """All layers in one tensor, whose axes are `order`, outermost first."""
        return NeedsMemory(self._config, parse_order(order, WHOLE_ORDER))

    def layer_separate(self, order: str = LAYER_ORDER) -> NeedsMemory:
        """One tensor a layer, whose axes are `order`, outermost first."""
        return NeedsMemory(self._config, parse_order(order, LAYER_ORDER))


@dataclass(frozen=True)
class NeedsMemory:
    """A layout whose shape is settled, waiting for storage. New memory is zeroed."""

    _config: LayoutConfig
    _order: Order

    def allocate_system(self) -> Ready:
        """Ordinary host memory, on huge pages where the system gives them."""
        return Ready(lambda: self._over_bytes(allocate_host(self._config.nbytes).tensor, Kind.SYSTEM, "system memory"))

    def allocate_pinned(self, device: int | None = None) -> Ready:
        """Host memory of the exact size, page-locked where CUDA runs, near GPU `device` (the current one)."""

        def build() -> PhysicalLayout:
            memory = allocate_host(self._config.nbytes, pinned=True, near=device)
            note = f"host memory that is not page-locked: {memory.unlocked}" if memory.unlocked else "pinned memory"
            return self._over_bytes(memory.tensor, Kind.PINNED, note, page_locked=memory.unlocked is None)

        return Ready(build)

    def allocate_device(self, device: int | None = None) -> Ready:
        """Memory of GPU `device`, by default the current one."""
        return Ready(lambda: self._over_bytes(gpu.allocate(self._config.nbytes, device), Kind.DEVICE, "GPU memory"))

    def allocate_disk(self, path: StrPath) -> Ready:
        """A preallocated file that is kept. One that exists is reopened, if it was made with the same config.

        A file holds each block in one piece, whatever the order: the engine converts on the way.
        """
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise LayoutError(f"path is {path!r}; pass the path of a file to create or reopen")
        return Ready(lambda: PhysicalLayout(Geometry.packed(self._config), BlockFile(path, self._config)))

    @entry_point(pure=True)
    def wrap(self, tensors: Tensor | Sequence[Tensor]) -> Ready:
        """An engine's own tensors, with no copy. Their strides are followed, so pages may be padded."""
        views = self._views(tensors)
        devices = {gpu.device_of(view) for view in views}
        if len(devices) > 1:
            raise LayoutError("the tensors are on several devices; build one layout for each, with first_layer")
        device = devices.pop()
        locked = device is None and all(gpu.is_page_locked(view) for view in views)
        kind = Kind.DEVICE if device is not None else Kind.PINNED if locked else Kind.SYSTEM
        geometry = Geometry.of_views(self._config, views)
        if aliased := geometry.aliased_layers():
            what = f"layers {aliased[0]} and {aliased[1]}" if len(set(aliased)) > 1 else f"parts of layer {aliased[0]}"
            raise LayoutError(f"{what} share memory; wrap each byte once")
        storage = MemoryStorage(kind, f"wrapped {kind} memory", views, device, locked)
        layout = PhysicalLayout(geometry, storage, [tensors] if isinstance(tensors, Tensor) else tensors)
        return Ready(lambda: layout)

    def _views(self, tensors: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        config, order = self._config, self._order
        if not isinstance(tensors, Tensor | Sequence):
            raise LayoutError(f"wrap takes a tensor or a list of tensors, not a {type(tensors).__name__}")
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        if "layer" in order:
            if len(listed) != 1:
                raise LayoutError(f"a fully contiguous layout is one tensor, not {len(listed)}; use layer_separate")
            return logical_view(listed[0], config, order, "the tensor").unbind(1)
        if len(listed) != config.num_layers:
            raise LayoutError(f"got {len(listed)} tensors for {config.num_layers} layers; pass one for each layer")
        return tuple(logical_view(tensor, config, order, f"tensor {index}") for index, tensor in enumerate(listed))

    def _over_bytes(self, memory: Tensor, kind: Kind, note: str, *, page_locked: bool = False) -> PhysicalLayout:
        config = self._config
        order = self._order if "layer" in self._order else ("layer", *self._order)
        whole = memory.view(config.dtype).view([axis_sizes(config)[axis] for axis in order])
        views = logical_view(whole, config, order, "the memory").unbind(1)
        storage = MemoryStorage(kind, note, views, gpu.device_of(memory), page_locked)
        return PhysicalLayout(Geometry.of_views(config, views), storage)


@dataclass(frozen=True)
class Ready:
    """A layout with its shape and storage chosen."""

    _build: Callable[[], PhysicalLayout]

    def build(self) -> PhysicalLayout:
        """Allocate or open the storage."""
        return entry_point(self._build)()
