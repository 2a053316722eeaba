"""Order an engine's copies against the caller's streams, and see each one to its end."""

from __future__ import annotations

import itertools
import logging
import threading
import weakref
from collections.abc import Sequence
from functools import partial

from blockmgr import driver, env
from blockmgr.driver import Event
from blockmgr.errors import ClosedError, TransferCancelledError
from blockmgr.layouts import device as devices
from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.backends.cuda import calibration, launch, scratch
from blockmgr.transfer.backends.cuda.blocking import BOUNCE_BYTES, is_direct, run_between
from blockmgr.transfer.backends.cuda.gates import EventGate, FlagGates
from blockmgr.transfer.backends.cuda.launch import Direction, End, Launch, Queue, direction_between
from blockmgr.transfer.backends.cuda.tasks import lowered
from blockmgr.transfer.backends.cuda.tuning import tuning_of
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.plan import Mode, Parts, Plan, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import Request
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.sides import Image

_log = logging.getLogger(__name__)

_MAX_LAUNCHES = 128  # For one copy. A full queue would block the thread that launches.
_BOUNCE_WORKERS = 3


class _DeviceWork:
    """A job's producers, and its launches, which stop when it ends. Any thread may call it."""

    def __init__(self, producers: list[Event]) -> None:
        self.producers = producers
        self._launches: weakref.WeakSet[Launch] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._stopped = False

    def watch(self, queued: Launch) -> None:
        with self._lock:
            self._launches.add(queued)
            if self._stopped:
                queued.stop()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for queued in self._launches:
                queued.stop()


class CudaBackend(Backend):
    """Queues copies on the caller's thread, and runs the GPU's share of staged ones on other backends' workers."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._cuda = driver.active()
        self._flags = FlagGates(self._cuda) if env.STREAM_FLAGS.switch(False) else None
        self._lock = threading.Lock()
        self._staging_tried = False

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_device(device).build(), shaped.allocate_system().build()

    def begin(self, job: Job) -> None:
        """On the caller's thread: mark the work that the copy must follow."""
        request, completion = job.request, job.completion
        gpus = [layout.device for layout in (request.dst, request.src) if layout.device is not None]
        if request.stream is driver.NO_STREAM:
            job.device_state = _DeviceWork([])
            return completion.when(lambda: completion.ended, job.device_state.stop)
        given = self._cuda.stream(request.stream, gpus[0])
        # A stream speaks for one GPU. On the other of two, the current stream does.
        others = [self._cuda.stream(None, index) for index in set(gpus) - {given.device}]
        state = job.device_state = _DeviceWork([self._cuda.gpu(one.device).record(one) for one in (given, *others)])
        completion.when(lambda: completion.ended, state.stop)
        if self._flags is not None:
            completion.gate = self._flags.gate(completion, gpus[0])

    def wait_for_producer(self, job: Job) -> None:
        """On a worker, before anything but a stream touches the job's memory."""
        for event in job.device_state.producers:
            event.wait()
        if job.stopped:
            raise TransferCancelledError("the transfer was stopped")

    def submit(self, job: Job) -> None:
        request = job.request
        src = End(request.src_ids, 0, request.src.device, request.src.device is not None or request.src.page_locked)
        dst = End(request.dst_ids, 0, request.dst.device, request.dst.device is not None or request.dst.page_locked)
        if is_direct(src, dst):
            self._queue_all(job, src, dst)
        else:
            self._bounce(job)

    def _queue_all(self, job: Job, src: End, dst: End) -> None:
        """All is queued before the handle exists, so a stream that waits for the copy needs nothing of the host."""
        request, state, blocks = job.request, job.device_state, job.whole.blocks
        gpu = self._cuda.gpu(next(index for index in (dst.device, src.device) if index is not None))
        queue = Queue(direction_between(src.device, dst.device), bool(request.background))
        pool = self.resources.pool(f"cuda{gpu.index}-{queue.direction.value}{'-background' * queue.background}", 1)
        pool.start()  # Before anything is queued that a thread must collect.
        layers, tuning = request.region.layers, tuning_of(gpu)
        width = _layers_a_launch(request, tuning.layer_group_bytes) if request.by_layer else len(layers)
        batches = 1 if request.by_layer else min(-(-request.nbytes // tuning.batch_bytes), _MAX_LAUNCHES)
        step = -(-blocks // batches)
        events = []
        with gpu.current():
            for producer in state.producers:
                producer.hold(queue.stream(gpu))
            for region in pipeline.layer_groups(request.region, width):
                plan = plan_blocks(request.src._geometry, request.dst._geometry, region, job.mode)
                for rows in (slice(first, min(first + step, blocks)) for first in range(0, blocks, step)):
                    if not job.hold():
                        return
                    try:
                        queued = launch.start(gpu, queue, plan, src.rows(rows), dst.rows(rows), tuning)
                    except BaseException:
                        job.let_go()
                        raise
                    state.watch(queued)
                    # The task holds the job, and with it the tensors at both ends, until the GPU has let go of them.
                    task = partial(_collect, job, Chunk(rows, region), queued)
                    try:
                        pool.submit(task)
                    except ClosedError:
                        task()
                events.append(queued.event)
        job.completion.gate = EventGate(self._cuda, gpu.index, layers, width, events)

    def _bounce(self, job: Job) -> None:
        """While one worker's chunk crosses the bus, another's is copied on the host."""
        request = job.request
        part_bytes = request.src.config.part_bytes
        budget = max(request.src.config.block_bytes, pipeline.DISK_WORKERS * BOUNCE_BYTES)
        name = f"cuda-bounce-{direction_between(request.src.device, request.dst.device).value}"
        pool = self.resources.pool(name + "-background" * bool(request.background), _BOUNCE_WORKERS)
        for chunk in pipeline.chunks(job, lambda region: region.parts * part_bytes, budget, BOUNCE_BYTES):
            pool.submit(partial(job.run, pipeline.copy_in_memory, self.resources, job, chunk))

    def run(self, job: Job, plan: Plan, src: Image, dst: Image) -> Parts:
        """On a worker: copy between two images, of which one or both are on a GPU, and wait."""
        self.wait_for_producer(job)
        index = next(index for index in (dst.device, src.device) if index is not None)
        ends = []
        for image, side, layout in ((src, "src", job.request.src), (dst, "dst", job.request.dst)):
            if image.device is not None:
                reachable = True
            elif image.geometry is layout._geometry and layout.kind in (Kind.SYSTEM, Kind.PINNED):
                reachable = layout.page_locked
            else:
                self._lock_staging(index)
                box = plan.boxes[0]
                first = int(image.base + box[side] + image.ids[0] * box[f"{side}_step"])
                reachable = self._cuda.gpu(index).reaches([first])
            ends.append(End(image.ids, image.base, image.device, reachable))
        return run_between(self._cuda, plan, ends[0], ends[1], bool(job.request.background), job.device_state.watch)

    def _lock_staging(self, near: int) -> None:
        with self._lock:
            if self._staging_tried:
                return
            self._staging_tried = True
            if why := devices.page_lock_array(self.resources.staging.memory.array, near):
                _log.warning("staging is not page-locked, which costs one more copy: %s", why)

    def warmup(self, layouts: Sequence[PhysicalLayout]) -> None:
        """Do now all that is slow, or that makes the driver wait for the device."""
        indexes = sorted({layout.device for layout in layouts if layout.device is not None})
        runs = [min(_longest_run(layout), scratch.HALF_BYTES) for layout in layouts if layout.page_locked]
        for index in indexes:
            gpu = self._cuda.gpu(index)
            gpu.function(launch.COPY_PROGRAM, "copy_blocks")
            calibration.calibrate(gpu)
            for direction, background in itertools.product(Direction, (False, True)):
                queue = Queue(direction, background)
                queue.stream(gpu)
                queue.stream(gpu, second=True)
                queue._replace(blocking=True).stream(gpu)
                launch.scratch_if_it_pays(gpu, tuning_of(gpu), queue, max(runs, default=0))
            bounces = len(indexes) > 1 or any(one.device is None and not one.page_locked for one in layouts)
            buffers = [gpu.pinned.take(size) for size in (1, *[BOUNCE_BYTES] * (_BOUNCE_WORKERS * bounces))]
            for buffer in buffers:
                gpu.pinned.give_back(buffer)
        if any(layout.kind in (Kind.DISK, Kind.REMOTE) for layout in layouts):
            self._lock_staging(indexes[0])


def _longest_run(host: PhysicalLayout) -> int:
    """The most bytes of one block that a copy can take through scratch."""
    config = host.config
    for layers, nbytes in ((config.layers, config.block_bytes), (config.layers[:1], config.layer_bytes)):
        region = Region.of(config)._replace(layers=layers)
        if lowered(plan_blocks(host._geometry, host._geometry, region, Mode.COPY)).packed("dst") is not None:
            return nbytes
    return 0


def _layers_a_launch(request: Request, group_bytes: int) -> int:
    """A power of two, so that copies of different sizes share their plans."""
    layers = len(request.region.layers)
    least = max(-(-layers // _MAX_LAUNCHES), -(-group_bytes * layers // request.nbytes))
    return 1 << (least - 1).bit_length()


def _collect(job: Job, chunk: Chunk, queued: Launch) -> None:
    try:
        job.deliver(chunk, queued.finish())
    except Exception as error:
        job.fail(error)
    finally:
        job.let_go()
