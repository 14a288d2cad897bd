"""Time jaxsmooth and a row's peers, check that their outputs agree, and evaluate the target."""

import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bench import r_peers
from bench.job import Job, Timing, time_call
from bench.processes import (
    CACHE_VARIABLE,
    CORE_COUNT,
    CPU_ENVIRONMENT,
    SINGLE_THREAD_ENVIRONMENT,
    call_python,
)
from bench.row_types import Peer, Row


def make_job(row: Row) -> Job:
    return Job(row.formula, row.data(), **row.options)


def time_ours(row: Row, job: Job) -> Timing:
    """Time `job` in a new process, after `row.priming_row` has filled the program cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {CACHE_VARIABLE: cache_directory if row.uses_cache else ""}
        if not row.gpu:
            environment |= CPU_ENVIRONMENT
        run_job = partial(call_python, row.ours, environment=environment)
        if row.priming_row:
            run_job(make_job(row.priming_row))
        wall_seconds, timing = time_call(lambda: run_job(job))
    return replace(timing, seconds=wall_seconds) if row.timing_scope == "process" else timing


def time_peer(row: Row, peer: Peer, job: Job) -> Timing:
    """A peer's one-thread time, divided by the number of cores if the job is a batch."""
    language, _, name = peer.entry_point.partition(":")
    if language == "R":
        run_job = partial(r_peers.time_peer, name, once=row.timing_scope == "process")
    else:
        run_job = partial(call_python, peer.entry_point, environment=SINGLE_THREAD_ENVIRONMENT)
    wall_seconds, timing = time_call(lambda: run_job(job))
    seconds = {
        "fit": timing.seconds,
        "job": timing.seconds * job.replicates,
        "process": wall_seconds,
    }[row.timing_scope]
    return replace(timing, seconds=seconds / CORE_COUNT if job.replicates > 1 else seconds)


def compare_with_peers(row: Row, job: Job, rounds: int) -> dict[str, Any]:
    """The record of a row in results.json.

    jaxsmooth and the fastest baseline alternate `rounds` times, so that host load affects both.
    """
    ours = time_ours(row, job)
    peer_job = replace(job, samples=ours.samples or (job.data,))
    timings = {peer: time_peer(row, peer, peer_job) for peer in row.peers}
    baselines = [peer for peer in row.peers if peer.is_baseline]
    baseline = min(baselines, key=lambda peer: timings[peer].seconds, default=None)
    for _ in range(rounds - 1):
        ours = min(ours, time_ours(row, job), key=_get_seconds)
        if baseline:
            timing = time_peer(row, baseline, peer_job)
            timings[baseline] = min(timings[baseline], timing, key=_get_seconds)

    peers, is_verified = {}, not row.peers
    for peer, timing in timings.items():
        discrepancy = _compute_discrepancy(ours, timing) if peer.same_model else None
        peers[peer.name] = {"seconds": timing.seconds, "discrepancy": discrepancy}
        if discrepancy is not None and (peer.is_baseline or row.gpu):
            is_verified |= discrepancy <= row.tolerance
    speedup = timings[baseline].seconds / ours.seconds if baseline else None
    target_seconds = _compute_target_seconds(row, rounds)
    if row.speedup:
        is_target_met = speedup >= row.speedup
    else:
        is_target_met = target_seconds is None or ours.seconds <= target_seconds
    return {
        "workload": row.workload,
        "seconds": ours.seconds,
        "compile_seconds": ours.compile_seconds,
        "peers": peers,
        "fastest_peer": baseline and baseline.name,
        "speedup": speedup,
        "target_speedup": row.speedup,
        "target_seconds": target_seconds,
        "verified": is_verified,
        "target_met": is_verified and is_target_met,
    }


def _compute_target_seconds(row: Row, rounds: int) -> float | None:
    if row.relative_target is None:
        return row.seconds
    factor, reference_row = row.relative_target
    job = make_job(reference_row)
    return factor * min(time_ours(reference_row, job).seconds for _ in range(rounds))


def _get_seconds(timing: Timing) -> float:
    return timing.seconds


def _compute_discrepancy(ours: Timing, peer: Timing) -> float:
    difference = np.asarray(peer.outputs) - np.asarray(ours.outputs)
    return float(np.abs(difference).max() / np.std(ours.outputs))
