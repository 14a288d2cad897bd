"""The program caches: reuse across processes, rejection of bad entries, and their size bounds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jaxsmooth as js
from jaxsmooth import core
from jaxsmooth.core.estimation.search import SearchOptions
from jaxsmooth.core.families.links import LINKS
from jaxsmooth.fitting.compiled_functions import apply_elementwise
from jaxsmooth.runtime import disk_cache, program_keys, programs
from jaxsmooth.runtime.compilation import compile_function
from jaxsmooth.runtime.effort import should_optimize
from jaxsmooth.runtime.settings import get_local_device

is_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or POSIX modes")

SCRIPT = """
import sys, jax, jaxsmooth as js
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, _, **kw: events.append(name))
data = js.datasets.load("mcycle").head(int(sys.argv[2]))
fit = js.fit(f"accel ~ s(times, k={sys.argv[1]})", data)
str(fit.summary())
print(sum("backend_compile" in name for name in events), repr(float(fit.sigma)))
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, str(tmp_path))
    programs.get_program.cache_clear()
    return tmp_path / "programs"


def run_script(k, row_count):
    command = [sys.executable, "-c", SCRIPT, str(k), str(row_count)]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=100)
    compile_count, sigma = output.stdout.split()
    return int(compile_count), float(sigma)


def compute_key(*arguments):
    signature, _ = programs.flatten_call(jnp.exp, arguments, {})
    return program_keys.compute_program_key(signature, get_local_device())


def test_a_new_process_compiles_nothing_even_for_another_formula(directory):
    compile_count, sigma = run_script(10, 133)
    assert compile_count > 0
    assert run_script(10, 133) == (0, sigma)
    other = js.fit("accel ~ s(times, k=17)", js.datasets.load("mcycle").head(90))
    assert run_script(17, 90) == (0, pytest.approx(other.sigma, rel=1e-12))


def test_jax_persistent_cache_does_not_damage_entries(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    _, sigma = run_script(10, 133)
    shutil.rmtree(directory)
    run_script(10, 133)
    assert run_script(10, 133) == (0, sigma)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "foreign", "not a program"])
def test_a_damaged_entry_is_replaced(directory, damage):
    values = np.arange(3.0)
    apply_elementwise(jnp.sin, values)
    (other_path,) = directory.iterdir()
    apply_elementwise(jnp.exp, values)
    (path,) = set(directory.iterdir()) - {other_path}
    content = path.read_bytes()
    if damage == "not a program":
        disk_cache.write_entry(path.stem, b"text")
    else:
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        options = {"truncated": content[:99], "flipped": flipped}
        path.write_bytes(options.get(damage) or other_path.read_bytes())
    programs.get_program.cache_clear()
    np.testing.assert_allclose(apply_elementwise(jnp.exp, values), np.exp(values))
    assert len(disk_cache.read_entry(path.stem)) > 1000


@pytest.mark.parametrize("location", ["", "file/cache"])
def test_a_disabled_or_unwritable_cache_only_compiles(directory, monkeypatch, location):
    monkeypatch.chdir(directory.parent)
    Path("file").touch()
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, location)
    assert apply_elementwise(jnp.exp, np.zeros(1)) == 1
    assert os.listdir() == ["file"]


@is_linux
def test_only_a_private_directory_is_used(directory, monkeypatch):
    disk_cache.write_entry("a", b"payload")
    assert directory.stat().st_mode & 0o777 == 0o700
    assert disk_cache.read_entry("a") == b"payload"
    directory.chmod(0o770)
    disk_cache.write_entry("b", b"payload")
    assert disk_cache.read_entry("a") is None and len(list(directory.iterdir())) == 1
    directory.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
    assert disk_cache.read_entry("a") is None


def test_eviction_removes_the_least_recently_used_entry(directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2500)
    for timestamp, key in enumerate("ab"):
        disk_cache.write_entry(key, bytes(1000))
        os.utime(directory / f"{key}.program", (timestamp, timestamp))
    (directory / "notes.txt").write_bytes(bytes(5000))
    disk_cache.read_entry("a")
    disk_cache.write_entry("c", bytes(1000))
    assert {path.name for path in directory.iterdir()} == {"a.program", "c.program", "notes.txt"}


def test_a_program_with_user_code_has_no_key():
    def compute_loglik(y, mean):
        return -((y - mean) ** 2)

    class CustomFamily(core.Family):
        pass

    def wrapper(x):
        return x

    wrapper.__module__, wrapper.__qualname__ = "jax.numpy", "exp"
    values = [
        core.Family(compute_loglik),
        CustomFamily(None),
        Partial(wrapper),
        Partial(lambda x: x),
    ]
    assert [compute_key(value) for value in values] == [None] * 4
    with pytest.raises(program_keys.UnversionedCodeError):
        program_keys.describe_value(SearchOptions("reml", optax.adam(0.1)))


def test_keys_differ_with_everything_that_changes_a_program(monkeypatch):
    inverses = {link.inverse for link in LINKS.values()}
    values = [np.zeros(2), np.zeros(3), np.zeros(2, int), 1.0, np.float32(1), None, (None,)]
    keys = [compute_key(value) for value in [*values, *map(Partial, inverses)]]
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX")
    keys.append(compute_key(None))
    monkeypatch.setattr(program_keys, "_SOURCE_HASH", "other")
    keys.append(compute_key(None))
    assert None not in keys and len(set(keys)) == len(keys)


@is_linux
def test_memory_mappings_stop_growing(directory):
    compute_sum = compile_function(lambda values: jnp.exp(values).sum())

    def count_mappings_after(sizes):
        for size in sizes:
            assert compute_sum(np.zeros(size)) == size
        return len(Path("/proc/self/maps").read_text().splitlines())

    capacity = programs.MAX_LOADED_PROGRAMS
    initial = count_mappings_after([1])
    full = count_mappings_after(range(2, 2 * capacity + 2))
    final = count_mappings_after(range(2 * capacity + 2, 3 * capacity + 2))
    assert final - full < capacity / 2 <= full - initial


def test_a_loop_of_short_batches_is_optimized_once_it_is_long():
    key = object()
    decisions = [should_optimize(key, 4, 10) for _ in range(4)]
    assert decisions == [False, False, True, True]
