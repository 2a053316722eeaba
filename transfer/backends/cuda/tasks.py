"""A plan in the forms that a GPU takes: small tasks for the kernel, or long runs for the copy engines."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np

from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.forks import cached_property
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.plan import AXES, AXIS, BOX, COUNT, DST, PART, POS, SRC, Mode, Parts, Plan, split, with_run

_FIELDS = ("src", "dst", "src_step", "dst_step", "pos", "bytes", "run", "run_inverse", "offsets", "lined", "depth")
_AXIS = np.dtype([(name, np.int64) for name in ("count", "inverse", "src", "dst", "pos")])
TASK = np.dtype([*((name, np.int64) for name in _FIELDS), ("unused", np.int64), ("axes", _AXIS, AXES)])

_MIN_TASK_BYTES = 32 << 10
_MAX_TASK_BYTES = 1 << 20  # The kernel's division is exact up to here.
_LINE_BYTES, _ROUND_BYTES = 128, 4096  # As in the kernel.
_WANTED_TASKS = 4096
_SHORTEST_LISTED_RUN = 4096  # A plan of shorter runs is not even spelt out to see whether they merge.


class Packed(NamedTuple):
    """A plan as two, which meet in a buffer of `nbytes` a pair: one run over the bus, and the kernel's."""

    run: Plan
    kernel: Plan


class Lowered:
    """What is worked out once for a plan. It must not refer to the plan, which is its key in a weak cache."""

    def __init__(self, plan: Plan) -> None:
        self._boxes, self._num_parts, self._mode, self._nbytes = plan.boxes, plan.num_parts, plan.mode, plan.nbytes
        self._packed: dict[str, Packed | None] = {}

    @cached_property
    def _cut(self) -> tuple[Ints, Ints]:
        """The tasks as rows of words, in the order of their parts, and the part of each."""
        boxes = self._boxes
        limit = min(max(self._nbytes // _WANTED_TASKS, _MIN_TASK_BYTES), _MAX_TASK_BYTES)
        axes = with_run(axes_of(boxes), boxes["run"])
        # An origin has its box in place of a count.
        origins = np.stack([np.arange(len(boxes)), boxes["src"], boxes["dst"], boxes["pos"], boxes["part"]], axis=1)
        for axis in range(AXES):
            origins, axes = split(origins, axes, axis, np.where(axes[:, axis, PART], 1, axes[:, axis, COUNT]))
        for axis in range(AXES):
            origins, axes = split(origins, axes, axis, np.maximum(limit // axes[:, axis + 1 :, COUNT].prod(axis=1), 1))
        origins, axes = split(origins, axes, AXES, np.full(len(axes), limit - limit % _ROUND_BYTES))
        order = np.argsort(origins[:, PART], kind="stable")
        origins, axes = origins[order], axes[order]

        tasks = np.zeros(len(origins), TASK)
        tasks["src"], tasks["dst"], tasks["pos"] = origins[:, SRC:PART].T
        tasks["src_step"], tasks["dst_step"] = boxes["src_step"][origins[:, 0]], boxes["dst_step"][origins[:, 0]]
        tasks["bytes"], tasks["run"] = axes[:, :, COUNT].prod(axis=1), axes[:, AXES, COUNT]
        tasks["run_inverse"] = _inverse(tasks["run"])
        outer = axes[:, AXES - 1 :: -1]
        outer[outer[:, :, COUNT] == 1, SRC:] = 0
        outer = np.take_along_axis(outer, np.argsort(outer[:, :, COUNT] == 1, axis=1, kind="stable")[..., None], axis=1)
        for name, column in (("count", COUNT), ("src", SRC), ("dst", DST), ("pos", POS)):
            tasks["axes"][name] = outer[:, :, column]
        tasks["axes"]["inverse"] = _inverse(outer[:, :, COUNT])
        tasks["depth"] = (outer[:, :, COUNT] > 1).sum(axis=1)
        runs = tasks["run"].copy()
        if self._mode is not Mode.COPY:
            runs |= np.bitwise_or.reduce(outer[:, :, POS], axis=1) | tasks["pos"]
        tasks["offsets"] = np.bitwise_or.reduce(outer[:, :, SRC] | outer[:, :, DST], axis=1) | runs
        tasks["lined"] = (runs % _LINE_BYTES == 0) * (tasks["bytes"] - tasks["bytes"] % _ROUND_BYTES)
        return tasks.view(np.int64).reshape(-1, TASK.itemsize // 8), origins[:, PART]

    @property
    def tasks(self) -> Ints:
        return self._cut[0]

    def parts(self, sums: Parts) -> Parts:
        """The kernel's sums [pair, task, 2], as a flat array [pair, part, 2] of our own."""
        if sums.shape[1] == self._num_parts:
            return sums.flatten()
        return np.add.reduceat(sums, np.flatnonzero(np.diff(self._cut[1], prepend=-1)), axis=1).ravel()

    @cached_property
    def folded(self) -> Plan:
        """The same bytes in runs as long as they can be, now that no digest part cuts them."""
        boxes = self._boxes.copy()
        axes = axes_of(boxes)
        for _ in range(AXES):
            folds = (axes[:, :, SRC:POS] == boxes["run"][:, None, None]).all(axis=2)
            boxes["run"] *= np.where(folds, axes[:, :, COUNT], 1).prod(axis=1)
            axes[folds, COUNT] = 1
        boxes["axes"] = axes.view(AXIS)[..., 0]
        return Plan(boxes, 0, Mode.COPY)

    @cached_property
    def piece_sizes(self) -> tuple[int, int]:
        """The least and the mean bytes in the contiguous pieces of one pair."""
        if self._nbytes < self.folded.num_runs * _SHORTEST_LISTED_RUN:
            return 0, 0
        sizes = self.folded.runs(ONE_PAIR, ONE_PAIR).nbytes
        return int(sizes.min()), self._nbytes // len(sizes)

    @cached_property
    def landed(self) -> Plan:
        """A plan that digests the destination. Run it with the destination's ids and base on both sides."""
        boxes = self._boxes.copy()
        boxes["src"], boxes["src_step"], boxes["axes"]["src"] = boxes["dst"], boxes["dst_step"], boxes["axes"]["dst"]
        return Plan(boxes, self._num_parts, Mode.DIGEST)

    def packed(self, host: str) -> Packed | None:
        """If a pair's bytes are one run on the `host` side, which is "src" or "dst"."""
        if host not in self._packed:
            self._packed[host] = self._pack(host, "dst" if host == "src" else "src")
        return self._packed[host]

    def _pack(self, host: str, buffer: str) -> Packed | None:
        boxes = self._boxes.copy()
        steps, first = boxes[f"{host}_step"], boxes[host].min()
        ends = boxes[host] + ((boxes["axes"]["count"] - 1) * boxes["axes"][host]).sum(axis=1) + boxes["run"]
        # No byte of a layout is there twice, so a span of this size has no gap.
        if ends.max() - first != self._nbytes or (steps != steps[0]).any():
            return None
        run = plan_run(self._nbytes, **{host: first, f"{host}_step": steps[0], f"{buffer}_step": self._nbytes})
        boxes[host], boxes[f"{host}_step"] = boxes[host] - first, self._nbytes
        return Packed(run, Plan(boxes, self._num_parts, self._mode))


_lowered: weakref.WeakKeyDictionary[Plan, Lowered] = weakref.WeakKeyDictionary()


def lowered(plan: Plan) -> Lowered:
    return _lowered.get(plan) or _lowered.setdefault(plan, Lowered(plan))


def plan_run(nbytes: int, **fields: int) -> Plan:
    """One contiguous piece a pair. The fields are a box's: `src`, `dst`, `src_step` and `dst_step`."""
    boxes = np.zeros(1, BOX)
    boxes["run"], boxes["axes"]["count"] = nbytes, 1
    for name, value in fields.items():
        boxes[name] = value
    return Plan(boxes, 0, Mode.COPY)


def axes_of(boxes: np.typing.NDArray[np.void]) -> Ints:
    """A copy of the boxes' axes, as [box, axis, field]."""
    return boxes["axes"].copy().view(np.int64).reshape(len(boxes), AXES, -1)


def _inverse(divisors: Ints) -> Ints:
    return -(-(1 << 40) // divisors)
