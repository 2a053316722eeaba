"""Two ways to make a consumer's stream wait for a copy without blocking the host. Both let it go however that ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmgr.driver import Driver, Event, Gpu
from blockmgr.runtime.handle import Completion

_FLAG_BYTES = 128


@dataclass(frozen=True)
class EventGate:
    """For a copy that is wholly queued, with one event for each `width` layers."""

    cuda: Driver
    device: int
    layers: range
    width: int
    events: list[Event]

    def __call__(self, stream: Any, layer: int | None) -> None:
        last = len(self.events) - 1 if layer is None else self.layers.index(layer) // self.width
        self.events[last].hold(self.cuda.stream(stream, self.device))


class FlagGates:
    """For a staged copy: the stream waits for a word in mapped memory, which the host sets with a plain store.

    CUDA cannot see what such a stream waits for. If the driver meanwhile drains the device, as it does to load a kernel
    or free memory, the copy is stuck until its deadline. So these are used only when asked for.

    A word only counts up, so it can serve the next wait before the stream has looked at it.
    """

    def __init__(self, cuda: Driver) -> None:
        self._cuda = cuda
        self._idle: list[NDArray[np.uint32]] = []

    def gate(self, completion: Completion[Any], device: int) -> Callable[[Any, int | None], None]:
        def park(stream: Any, layer: int | None) -> None:
            found = self._cuda.stream(stream, device)
            needed = len(completion.layers) if layer is None else completion.layers.index(layer) + 1

            def passed() -> bool:
                return completion.ended or completion.layers_ready >= needed

            def let_go() -> None:
                flag[0] = value
                self._idle.append(flag)

            if passed():
                return
            gpu = self._cuda.gpu(found.device)
            flag = self._take(gpu)
            value = (int(flag[0]) + 1) % (1 << 32)
            completion.when(passed, let_go)
            at_least = int(self._cuda.cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)
            gpu.call("cuStreamWaitValue32", found.handle, flag.ctypes.data, value, at_least)

        return park

    def _take(self, gpu: Gpu) -> NDArray[np.uint32]:
        try:
            return self._idle.pop()
        except IndexError:
            # The page is never given back: nobody knows when the last stream has passed it.
            first, *rest = gpu.pinned.take(_FLAG_BYTES).words().view(np.uint32).reshape(-1, _FLAG_BYTES // 4)
            self._idle.extend(rest)
            return np.asarray(first)
