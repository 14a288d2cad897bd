"""The JAX and BLAS settings that `js.*` runs under, and the check for an unsafe fork."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any

import jax
from jax._src import config as jax_config  # for options that have no public object
from jax._src.xla_bridge import backends_are_initialized  # any public query would start JAX

# A started JAX has many threads, and a fork keeps one. This detects, on Linux, a fork that occurred
# before this module could register its hook.
_is_forked = backends_are_initialized() and len(list(Path("/proc/self/task").glob("*"))) == 1
_was_started_before_fork = False

_blas_lock = RLock()


@contextmanager
def use_jax_settings() -> Iterator[None]:
    """Set, for this thread only, each JAX option that can change a result or reject our programs.

    The searches evaluate NaN and infinite trial values on purpose. `jax.default_device` is kept.
    A caller's trace is suspended, so that concrete data give concrete results inside `jax.jit`.
    """
    if _is_forked:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would deadlock in it. Start "
            'workers with multiprocessing.get_context("spawn"), or use joblib\'s default backend.'
        )
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.disable_jit(False),
        jax.core.eval_context(),
        jax_config.traceback_in_locations_limit(0),  # they take a seventh of the tracing time
    ):
        yield


def get_default_devices() -> list[Any]:
    """Return this thread's `jax.default_device` (a device or a platform), or else all devices."""
    default = jax.default_device.value
    return jax.devices(default) if default is None or isinstance(default, str) else [default]


def get_local_device() -> Any:
    """Return the device for single fits: this thread's `jax.default_device`, or else the CPU.

    An accelerator runs one fit more slowly, and its sums are not reproducible.
    """
    if jax.default_device.value is None and "cpu" in (jax_config.jax_platforms.value or "cpu"):
        return jax.local_devices(backend="cpu")[0]
    process_index = jax.process_index()
    return next(device for device in get_default_devices() if device.process_index == process_index)


@contextmanager
def use_serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread: its threads compete with ours, and spin for 0.1 s after a call.

    The limit is process-wide, and threadpoolctl lets only the thread that set it restore it. So one
    thread holds it at a time, and a concurrent caller leaves it unchanged.
    """
    if not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _blas_lock.release()


@cache
def _get_blas_controller() -> Any:
    import scipy.linalg  # noqa: F401  JAX's LAPACK, which threadpoolctl detects only once loaded
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _record_jax_state() -> None:
    global _was_started_before_fork
    _was_started_before_fork = backends_are_initialized()


def _mark_child_process() -> None:
    global _is_forked
    _is_forked = _was_started_before_fork


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_record_jax_state, after_in_child=_mark_child_process)
