"""Whether a program has done enough work in this process to repay optimizing its machine code."""

from collections.abc import Hashable
from threading import Lock

from cachetools import LRUCache

MAX_TRACKED_PROGRAMS = 1024
# Optimizing takes seconds, and saves milliseconds in each call on up to `SMALL_ROW_COUNT` rows.
MIN_OPTIMIZED_CALLS, SMALL_ROW_COUNT = 500, 1024

_total_work: LRUCache[Hashable, float] = LRUCache(MAX_TRACKED_PROGRAMS)
_lock = Lock()


def should_optimize(key: Hashable, work: float, min_work: float) -> bool:
    """Add `work` to the total for `key`, and return whether that has reached `min_work`.

    The total makes a loop of short jobs switch too. It counts work, not time, and ignores the disk
    cache, so that a script gives identical results each time that it runs.
    """
    with _lock:
        _total_work[key] = total = _total_work.get(key, 0) + work
    return total >= min_work


def is_repeated(key: Hashable, row_count: int) -> bool:
    """`should_optimize` for one more call on `row_count` rows."""
    return should_optimize(key, max(row_count / SMALL_ROW_COUNT, 1), MIN_OPTIMIZED_CALLS)
