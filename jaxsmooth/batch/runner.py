"""Run a pure function of the replicate index in chunks, across devices, with checkpoints."""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxsmooth.batch import fingerprint, sizes
from jaxsmooth.batch.checkpoint import Checkpoint
from jaxsmooth.runtime.effort import should_optimize
from jaxsmooth.runtime.programs import flatten_call, get_program
from jaxsmooth.runtime.settings import get_default_devices, use_jax_settings, use_serial_blas

MESH_AXIS = "replicates"
PROGRESS_DELAY_SECONDS = 2.0
# In replicates times `Job.floats`. Optimizing takes seconds more, and runs about 3 times faster.
MIN_OPTIMIZED_WORK = 2.5e7


@dataclass(frozen=True)
class Job:
    """The calls `task(i)` for i = 0 … count − 1.

    Attributes:
        task: A pure function from the replicate index to a pytree of arrays. The arrays bound in
            the `Partial` are passed as arguments, not compiled in as constants.
        count: The number of replicates.
        floats: The approximate working memory of one call, in floats. It sets the chunk size.
        uneven: Whether a few calls take many more iterations than the rest.
        max_chunk_size: A bound on the default chunk size, for a job with few calls.
        compile_cost: The time that optimizing the task takes, relative to a refit's.
    """

    task: Partial
    count: int
    floats: int
    uneven: bool = False
    max_chunk_size: int | None = None
    compile_cost: float = 1.0


def run(
    jobs: Sequence[Job],
    *,
    chunk_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    devices: Sequence[Any] | None = None,
    max_gigabytes: float = sizes.MAX_GIGABYTES,
) -> list[Any]:
    """Run every replicate of each job, in float64.

    Args:
        jobs: The jobs, which run in order.
        chunk_size: The number of replicates that one device computes at once. Defaults to a size
            derived from `Job.floats`.
        checkpoint: A directory to save results to and resume from.
        progress: Whether to show a progress bar during long runs.
        devices: The JAX devices. Defaults to `jax.default_device` if that is set, and otherwise to
            all devices of all hosts.
        max_gigabytes: The limit on the total size of the results.

    Returns:
        For each job, the pytree of its task as NumPy arrays with a leading axis of length `count`.

    Raises:
        ValueError: If the results would exceed `max_gigabytes`, or the checkpoint is corrupt or
            belongs to other jobs.
    """
    total = sum(job.count for job in jobs)
    check_size = partial(
        sizes.check_result_size,
        f"The results of {total:,} replicates",
        max_gigabytes=max_gigabytes,
        remedy="Request fewer replicates, or raise max_gigabytes.",
    )
    check_size(total)  # a lower bound of one byte each, to fail before tracing
    with use_jax_settings(), closing(_ProgressBar(total, progress)) as bar:
        devices = list(devices or get_default_devices())
        chunked_jobs = [_ChunkedJob(job, chunk_size, devices) for job in jobs]
        check_size(sum(job.result_bytes for job in chunked_jobs))
        store = None if checkpoint is None else Checkpoint(checkpoint, _hash_jobs(jobs))
        return [_run_job(job, job_index, store, bar) for job_index, job in enumerate(chunked_jobs)]


def _run_chunk(task: Partial, index_range: Array, size: int, mesh: Mesh | None) -> Any:
    """Run `size` replicates per device from `index_range[0]`, clamped to `index_range[1]`."""

    def run_on_device(task: Partial, index_range: Array, device_index: Array | int = 0) -> Any:
        indices = index_range[0] + device_index * size + jnp.arange(size)
        return jax.vmap(task)(jnp.minimum(indices, index_range[1]))

    if mesh is None:
        return run_on_device(task, index_range)
    # Under shard_map each device exits its loops as soon as its local replicates converge.
    outputs = jax.shard_map(
        lambda task, index_range: run_on_device(task, index_range, lax.axis_index(MESH_AXIS)),
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(MESH_AXIS),
        check_vma=False,
    )(task, index_range)
    if mesh.is_multi_process:
        return lax.with_sharding_constraint(outputs, NamedSharding(mesh, PartitionSpec()))
    return outputs


class _ChunkedJob:
    """A job transferred to its devices. The chunk shape does not depend on the job's count."""

    def __init__(self, job: Job, chunk_size: int | None, devices: list[Any]) -> None:
        local_device = next(
            device for device in devices if device.process_index == jax.process_index()
        )
        if chunk_size is None:
            chunk_size = sizes.choose_chunk_size(local_device, job.floats, job.uneven)
            chunk_size = min(chunk_size, job.max_chunk_size or chunk_size)
        self.count = job.count
        self.size = sizes.check_count("chunk_size", chunk_size)
        self.stride = self.size * len(devices)
        self.thread_count = sizes.choose_thread_count(devices, self.size * job.floats)
        # An accelerator has memory for one chunk at a time.
        self._device_lock = nullcontext() if local_device.platform == "cpu" else Lock()
        self._local_device = local_device
        self.mesh = Mesh(np.array(devices), (MESH_AXIS,)) if len(devices) > 1 else None
        self.is_multi_process = self.mesh is not None and self.mesh.is_multi_process
        arguments = (self._transfer_task(job.task, local_device), np.zeros(2, np.int64))
        signature, leaves = flatten_call(_run_chunk, arguments, {}, (self.size, self.mesh))
        is_optimized = local_device.platform != "cpu" or should_optimize(
            signature, job.count * job.floats, MIN_OPTIMIZED_WORK * job.compile_cost
        )
        self._program = get_program(signature, leaves, is_optimized, local_device)
        self._task_leaves = leaves[:-1]
        self.shapes, self.structure = jax.tree.flatten(self._program.output_types)
        replicate_bytes = sum(
            math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in self.shapes
        )
        self.result_bytes = replicate_bytes * job.count

    def _transfer_task(self, task: Partial, local_device: Any) -> Partial:
        if self.mesh is None:
            return jax.device_put(task, local_device)
        replicated = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(
            lambda leaf: jax.make_array_from_process_local_data(replicated, np.asarray(leaf)), task
        )

    def compute_chunk(self, results: list[np.ndarray], start: int) -> int:
        """Write the chunk that begins at `start` into `results`, and return its stop index."""
        index_range = np.array([start, self.count - 1])
        with self._device_lock, use_jax_settings(), jax.default_device(self._local_device):
            outputs = jax.block_until_ready(self._program([*self._task_leaves, index_range]))
        stop = min(start + self.stride, self.count)
        for result, output in zip(results, jax.tree.leaves(outputs), strict=True):
            result[start:stop] = np.asarray(output)[: stop - start]
        return stop


def _run_job(job: _ChunkedJob, job_index: int, store: Checkpoint | None, bar: _ProgressBar) -> Any:
    results = [np.empty((job.count, *leaf.shape[1:]), leaf.dtype) for leaf in job.shapes]
    completed_count = store.restore(job_index, results) if store else 0
    if store and job.is_multi_process:
        from jax.experimental.multihost_utils import process_allgather

        completed_count = int(process_allgather(np.int64(completed_count)).min())
    bar.completed_count += completed_count
    starts = range(completed_count, job.count, job.stride)

    def record_progress(stop: int) -> None:
        nonlocal completed_count
        completed_count, added_count = stop, stop - completed_count
        bar.advance(added_count)
        if store and store.is_due():
            store.save(job_index, results, completed_count)

    try:
        thread_count = max(min(job.thread_count, len(starts)), 1)
        _map_in_order(partial(job.compute_chunk, results), starts, thread_count, record_progress)
    finally:
        if store:
            store.save(job_index, results, completed_count)
    return jax.tree.unflatten(job.structure, results)


def _map_in_order(
    function: Callable[[int], int],
    starts: range,
    thread_count: int,
    on_result: Callable[[int], None],
) -> None:
    """Call `on_result(function(start))` for each of `starts` in order, using a thread pool.

    After a KeyboardInterrupt, calls that have started are completed and reported.
    """
    pending: deque[Future[int]] = deque()

    def report_oldest() -> None:
        on_result(pending[0].result())
        pending.popleft()

    with use_serial_blas() if thread_count > 1 else nullcontext():
        pool = ThreadPoolExecutor(thread_count)
        try:
            for start in starts:
                pending.append(pool.submit(function, start))
                if len(pending) > 2 * thread_count:
                    report_oldest()
            while pending:
                report_oldest()
        finally:
            pool.shutdown(cancel_futures=True)
            while pending and not pending[0].cancelled() and pending[0].exception() is None:
                report_oldest()


def _hash_jobs(jobs: Sequence[Job]) -> str:
    """Hash the programs and their inputs. Counts are excluded, so a study can be extended."""
    digests = []
    for job in jobs:
        program = fingerprint.trace_program(lambda task, i: task(i), job.task, np.int64(0))
        digests.append(program.digest)
        digests.extend(map(fingerprint.hash_array, jax.tree.leaves(job.task)))
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


class _ProgressBar:
    """A tqdm bar that appears `PROGRESS_DELAY_SECONDS` after the first chunk completes."""

    def __init__(self, total: int, enabled: bool) -> None:
        self.total = total
        self.completed_count = 0
        self._enabled = enabled and jax.process_index() == 0
        self._show_at = math.inf
        self._bar: Any = None

    def advance(self, replicates: int) -> None:
        self.completed_count += replicates
        now = time.monotonic()
        self._show_at = min(self._show_at, now + PROGRESS_DELAY_SECONDS)
        if self._bar is not None:
            self._bar.update(self.completed_count - self._bar.n)
        elif self._enabled and now >= self._show_at and self.completed_count < self.total:
            from tqdm import tqdm

            self._bar = tqdm(total=self.total, initial=self.completed_count, unit=" replicates")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
