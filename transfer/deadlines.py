"""How long things may take when the caller does not say."""

_BASE_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 20e6


def deadline_for(nbytes: int, base: float = _BASE_SECONDS) -> float:
    """The seconds within which any working route moves this much."""
    return base + nbytes / _SLOWEST_BYTES_PER_SECOND
