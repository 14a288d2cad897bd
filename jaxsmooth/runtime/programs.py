"""Compiled programs, cached in memory and on disk. Call these under `use_jax_settings`."""

import math
import pickle
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import jax
import numpy as np
from cachetools import LRUCache, cached
from jax._src.config import persistent_cache_min_compile_time_secs  # no public context manager
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.tree_util import PyTreeDef

from jaxsmooth.runtime import disk_cache
from jaxsmooth.runtime.compile_options import FAST_COMPILE_OPTIONS, OPTIMIZED_COMPILE_OPTIONS
from jaxsmooth.runtime.program_keys import compute_program_key

# A large program takes about 400 memory mappings, and Linux allows a process 65,530. XLA retains
# half of the mappings of the 64 programs that it compiled last.
MAX_LOADED_PROGRAMS = 64


class Signature(NamedTuple):
    """What the trace of `function(*arguments, *static_arguments, **keywords)` depends on."""

    function: Callable
    structure: PyTreeDef  # of the arguments and keywords
    leaf_types: tuple[tuple[tuple[int, ...], Any, bool], ...]  # shape, dtype and weak type
    static_arguments: tuple[Hashable, ...]


def flatten_call(
    function: Callable,
    arguments: tuple,
    keywords: dict,
    static_arguments: tuple[Hashable, ...] = (),
) -> tuple[Signature, list]:
    """Return the signature of a call, and the leaves of `arguments` and `keywords`."""
    leaves, structure = jax.tree.flatten((arguments, keywords))
    return Signature(function, structure, tuple(map(_get_type, leaves)), static_arguments), leaves


def _get_type(leaf: Any) -> tuple[tuple[int, ...], Any, bool]:
    if isinstance(leaf, np.ndarray | np.generic):  # ten times faster than `jax.typeof`
        return leaf.shape, leaf.dtype, False
    abstract = jax.typeof(leaf)
    return abstract.shape, abstract.dtype, abstract.weak_type


class Program:
    """An executable for one signature: loaded from disk, or else compiled on its first call.

    Attributes:
        output_types: A pytree with the `shape` and `dtype` of each output.
    """

    def __init__(self, signature: Signature, leaves: list, is_optimized: bool, device: Any) -> None:
        self._lock = Lock()
        self._key, self._is_cpu = None, device.platform == "cpu"
        if self._is_cpu:
            self._key = compute_program_key((signature, is_optimized), device)
        self._executable: Any = None if self._key is None else _load_executable(self._key, device)
        if self._executable is not None:
            self.output_types = self._executable.out_info
            return

        # JAX's caches refer weakly to this closure, so they release the executable with it.
        def call_with_leaves(*leaves: Any) -> Any:
            arguments, keywords = jax.tree.unflatten(signature.structure, leaves)
            return signature.function(*arguments, *signature.static_arguments, **keywords)

        call_with_leaves.__name__ = signature.function.__name__
        options = OPTIMIZED_COMPILE_OPTIONS if is_optimized else FAST_COMPILE_OPTIONS
        self._traced: Any = jax.jit(call_with_leaves, compiler_options=options).trace(*leaves)
        self.output_types = self._traced.out_info

    def __call__(self, leaves: list) -> Any:
        with self._lock:
            if self._executable is None:
                # An executable that JAX's persistent cache served cannot be serialized again.
                with (
                    persistent_cache_min_compile_time_secs(math.inf)
                    if self._is_cpu
                    else nullcontext()
                ):
                    self._executable, self._traced = self._traced.lower().compile(), None
                if self._key is not None:
                    _store_executable(self._key, self._executable)
        return self._executable(*leaves)


@cached(
    LRUCache(MAX_LOADED_PROGRAMS),
    key=lambda signature, leaves, *options: (signature, *options),
    lock=Lock(),
    info=True,
)
def get_program(signature: Signature, leaves: list, is_optimized: bool, device: Any) -> Program:
    """Return the program for `signature`. Call it with `device` as the default device."""
    return Program(signature, leaves, is_optimized, device)


def _load_executable(key: str, device: Any) -> Any:
    if (payload := disk_cache.read_entry(key)) is None:
        return None
    _initialize_lapack()
    try:
        serialized, in_tree, out_tree = pickle.loads(payload)
        return deserialize_and_load(serialized, in_tree, out_tree, device.client, [device])
    except Exception:  # whatever the cause, compiling gives the same program
        return None


def _store_executable(key: str, executable: Any) -> None:
    with suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):  # not serializable
        disk_cache.write_entry(key, pickle.dumps(serialize(executable)))


@cache
def _initialize_lapack() -> None:
    """JAX binds LAPACK when it first lowers a call to it. A loaded program would crash without."""
    jax.jit(jax.lax.linalg.cholesky).trace(np.eye(2)).lower(lowering_platforms=("cpu",))
