def kernels() -> tuple[str, ...]: ...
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
