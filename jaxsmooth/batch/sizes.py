"""Chunk sizes, thread counts and memory limits."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

MAX_GIGABYTES = 16.0
CACHE_BYTES = 2**24  # a CPU chunk is fastest at about this size
CHUNK_BYTES = 2**27  # but grows up to this to give matrix products MIN_CPU_CHUNK columns
THREAD_BYTES = 2**30  # for the chunks of all threads together
MIN_CPU_CHUNK = 32
MAX_CPU_CHUNK = 512
MAX_ACCELERATOR_CHUNK = 65_536
# A chunk takes as many iterations as its slowest replicate.
MAX_UNEVEN_CPU_CHUNK = 128
MAX_UNEVEN_ACCELERATOR_CHUNK = 8192
ACCELERATOR_BYTES = 2**32  # saturates a device; a short run still computes a full chunk
MAX_COPYING_THREADS = 8
BLOCK_FLOATS = 2**22


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1; got {value!r}")
    return int(value)


def check_result_size(description: str, size: float, max_gigabytes: float, remedy: str) -> None:
    """Raise ValueError if `size`, in bytes, exceeds `max_gigabytes`."""
    if size > max_gigabytes * 1e9:
        raise ValueError(
            f"{description} would take at least {size / 1e9:,.1f} GB, and the limit is "
            f"{max_gigabytes:g} GB. {remedy}"
        )


def choose_chunk_size(device: Any, float_count: int, is_uneven: bool = False) -> int:
    """Choose the replicates per device, a power of two, for `float_count` floats per replicate."""
    replicate_bytes = 8 * max(float_count, 1)
    if device.platform == "cpu":
        max_size = MAX_UNEVEN_CPU_CHUNK if is_uneven else MAX_CPU_CHUNK
        min_size = min(CHUNK_BYTES // replicate_bytes, MIN_CPU_CHUNK)
        size = max(min(CACHE_BYTES // replicate_bytes, max_size), min_size)
    else:
        # Some allocators report no limit.
        memory_bytes = (device.memory_stats() or {}).get("bytes_limit", 2**33)
        max_size = MAX_UNEVEN_ACCELERATOR_CHUNK if is_uneven else MAX_ACCELERATOR_CHUNK
        size = min(min(memory_bytes // 8, ACCELERATOR_BYTES) // replicate_bytes, max_size)
    return 1 << (max(size, 1).bit_length() - 1)


def choose_thread_count(devices: Sequence[Any], float_count: int) -> int:
    """Choose the number of concurrent chunks, for `float_count` floats per chunk."""
    if len(devices) > 1:
        return 1  # all devices must execute the chunks in the same order
    from joblib import cpu_count

    core_count = cpu_count()  # within the CPU affinity and the cgroup quota
    if devices[0].platform != "cpu":
        return min(max(core_count, 2), MAX_COPYING_THREADS)  # one computes, and the rest copy
    return max(min(core_count, THREAD_BYTES // (8 * max(float_count, 1))), 1)


def iterate_blocks(length: int, width: int) -> Iterator[slice]:
    """Split `length` items of `width` floats each into slices of about `BLOCK_FLOATS` floats."""
    step = max(BLOCK_FLOATS // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, max(length, 1), step))
