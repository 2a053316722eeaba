def kernels() -> tuple[str, ...]: ...

_End = tuple[bytes, bytes, bytes, bytes, int]

def descriptors(rows: bytearray, sizes: bytes, src: _End, dst: _End, /) -> int: ...
def run(
    boxes: bytes,
    num_parts: int,
    src_base: int,
    src_ids: bytes,
    dst_base: int,
    dst_ids: bytes,
    flags: int,
    threads: int,
    kernel: int,
    release_gil: bool,
    stop: bytearray,
    packing: bytes = ...,
    /,
) -> bytes | None: ...
def read_object(
    boxes: bytes,
    num_parts: int,
    base: int,
    ids: bytes,
    slots: bytes,
    tags: bytes,
    salts: bytes,
    bad: bytearray,
    flags: int,
    kernel: int,
    stop: bytearray,
    /,
) -> tuple[bytes, int]: ...
def wire(
    boxes: bytes,
    num_parts: int,
    base: int,
    ids: bytes,
    stream: int,
    room: int,
    notes: bytearray,
    flags: int,
    kernel: int,
    release_gil: bool,
    stop: bytearray,
    /,
) -> tuple[bytes, int]: ...

# Staging, agents, copies and runners are capsules. An int that is returned is 0, an errno, or an error of posix.h.
def new_staging(nbytes: int, /) -> object: ...
def take(staging: object, nbytes: int, /, *stop: bytearray) -> int: ...  # The offset, or -1.
def give_back(staging: object, offset: int, /) -> None: ...
def usage(staging: object, /) -> tuple[int, int]: ...  # In use, and the peak.
def new_agent(functions: int, name: str, queue: str, /) -> object: ...
def is_open(agent: object, /) -> bool: ...
def move(agent: object, address: int, nbytes: int, fd: int, file_bytes: int, pieces: bytes, write: bool, /) -> int: ...
def new_copy(
    options: bytes, boxes: bytes, src_ids: bytes, dst_ids: bytes, bad: bytearray, stop: bytearray, /, *file: bytes
) -> tuple[object, bytes]: ...  # With its digest parts, which are filled in as it runs.
def run_slots(copy: object, agent: object, buffer: int, /) -> int: ...
def state(copy: object, /) -> tuple[int, int, int, int, int]: ...  # Events, layers ready, done, error, touching.
def wait_for(copy: object, events: int, seconds: float, /) -> None: ...
def ring(copy: object, /) -> None: ...
def stop(copy: object, /) -> None: ...
def new_runner(staging: object, /) -> object: ...
def submit(runner: object, copy: object, queue: int, number: int, staging_address: int, /) -> None: ...
def serve(runner: object, queue: int, /, *agent: object) -> int: ...
def news(runner: object, into: bytearray, /) -> int: ...
def urge(runner: object, change: int, /) -> None: ...
def give_way(runner: object, /) -> None: ...
def close_runner(runner: object, /) -> None: ...
