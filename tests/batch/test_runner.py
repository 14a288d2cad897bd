"""The results for a seed do not depend on chunking, sharding or interruption."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import jax
import numpy as np
import pytest
import runner_process
from runner_process import COUNT, make_job, run_delayed_replicate

from jaxsmooth import batch
from jaxsmooth.batch import runner
from jaxsmooth.runtime.atomic_files import write_atomically
from jaxsmooth.runtime.programs import get_program


@pytest.fixture(scope="module")
def expected():
    """The same draws without the runner, and their roots from NumPy."""
    with jax.enable_x64(True):
        scheme = make_job().task.args[1]
        draw = jax.jit(lambda key: batch.bootstrap(key, lambda _, counts: counts, scheme, COUNT))
        counts = np.asarray(draw(jax.random.key(0)))
    return {"counts": counts, "root": np.exp(counts @ scheme.y / 2), "index": np.arange(COUNT)}


def assert_results_equal(result, expected):
    np.testing.assert_array_equal(result["index"][:COUNT], expected["index"])
    np.testing.assert_array_equal(result["counts"][:COUNT], expected["counts"])
    np.testing.assert_allclose(result["root"][:COUNT], expected["root"], rtol=1e-12)


@contextmanager
def start_process(*arguments):
    command = [sys.executable, runner_process.__file__, *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
        try:
            yield child
        finally:
            child.kill()


def count_saved_rows(directory):
    return sum(len(np.load(path)["arr_0"]) for path in directory.glob("*.npz"))


@pytest.mark.parametrize("chunk_size", [1, 7, None])
def test_results_do_not_depend_on_chunk_size(expected, chunk_size):
    assert_results_equal(batch.run([make_job()], chunk_size=chunk_size)[0], expected)


def test_longer_run_has_same_prefix_without_recompiling(expected):
    batch.run([make_job(3, seed=9)])
    program_count = get_program.cache_info().misses
    assert_results_equal(batch.run([make_job(5000)])[0], expected)
    assert get_program.cache_info().misses == program_count


def test_results_match_on_four_devices(expected, tmp_path):
    with start_process("devices", tmp_path) as child:
        assert child.wait(120) == 0
    assert_results_equal(np.load(tmp_path / "0.npz"), expected)


def test_results_match_on_two_processes(expected, tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's collectives listen at this host's name, which is not loopback here")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with (
        start_process("hosts", tmp_path, address, 0) as a,
        start_process("hosts", tmp_path, address, 1) as b,
    ):
        assert (a.wait(120), b.wait(120)) == (0, 0)
    for rank in range(2):
        assert_results_equal(np.load(tmp_path / f"{rank}.npz"), expected)
    assert count_saved_rows(tmp_path / "checkpoint") == COUNT


def test_killed_run_resumes_from_checkpoint(expected, tmp_path, capsys):
    with start_process("slow", tmp_path) as child:
        while not any(tmp_path.glob("*.npz")):
            assert child.stdout.readline()
        child.kill()
        assert child.wait() == -signal.SIGKILL
    saved_count = count_saved_rows(tmp_path)
    (result,) = batch.run(
        [make_job(saved_count + COUNT, task=run_delayed_replicate)],
        chunk_size=5,
        checkpoint=tmp_path,
    )
    assert min(map(int, capsys.readouterr().out.split())) == saved_count + 4
    assert_results_equal(result, expected)
    np.testing.assert_array_equal(result["index"], np.arange(saved_count + COUNT))


def test_keyboard_interrupt_checkpoints_started_chunks(tmp_path):
    with start_process("slow", tmp_path) as child:
        started = [child.stdout.readline() for _ in range(3)]
        time.sleep(0.03)
        child.send_signal(signal.SIGINT)
        started += child.stdout.readlines()
        assert child.wait(60) == -signal.SIGINT
    assert count_saved_rows(tmp_path) == 4 * len(started) < 10_000


def run_doubled_index(key, scheme, index):
    return runner_process.run_replicate(key, scheme, 2 * index)


@pytest.mark.parametrize(
    "other_job", [make_job(seed=1), make_job(y=np.ones(20)), make_job(task=run_doubled_index)]
)
def test_checkpoint_of_different_job_raises(tmp_path, other_job):
    batch.run([make_job()], checkpoint=tmp_path)
    with pytest.raises(ValueError, match="belongs to another study"):
        batch.run([other_job], checkpoint=tmp_path)


def test_checkpoint_supports_shorter_runs_and_reports_corruption(expected, tmp_path):
    for count in (100, 300, COUNT):
        (result,) = batch.run([make_job(count)], checkpoint=tmp_path)
    assert_results_equal(result, expected)
    first = min(tmp_path.glob("*.npz"))
    first.write_bytes(first.read_bytes()[:-50])
    with pytest.raises(ValueError, match=f"{first.name} is corrupt"):
        batch.run([make_job()], checkpoint=tmp_path)
    first.unlink()
    assert_results_equal(batch.run([make_job()], checkpoint=tmp_path)[0], expected)


def test_progress_bar_appears_only_after_delay(capsys, monkeypatch):
    batch.run([make_job(2000)])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(runner, "PROGRESS_DELAY_SECONDS", 0)
    batch.run([make_job(2000)], chunk_size=512, progress=False)
    assert capsys.readouterr().err == ""
    batch.run([make_job(2000)], chunk_size=512)
    assert "2000/2000" in capsys.readouterr().err


@pytest.mark.parametrize(("count", "size"), [(10**12, "1,000.0"), (10**9, "176.0")])
def test_results_above_size_limit_raise(count, size):
    with pytest.raises(ValueError, match=f"at least {size} GB, and the limit is 16 GB"):
        batch.run([make_job(count)])


def test_interrupted_write_preserves_existing_file(tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
