import gc
import os
import tempfile

import jax
import pytest

from jaxsmooth.runtime.compile_options import FAST_COMPILE_OPTIONS

# Nearly all of the tests' time is compilation. The benchmark checks the optimized programs.
_FLAGS = " ".join(f"--{name}={str(value).lower()}" for name, value in FAST_COMPILE_OPTIONS.items())
# Each xdist worker has one core, so parallel code generation and BLAS threads only add work.
os.environ.setdefault("XLA_FLAGS", f"{_FLAGS} --xla_cpu_parallel_codegen_split_count=1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)  # tracing allocates many objects, and few cycles


def pytest_configure(config):
    """Give the run an empty program cache, which xdist's workers and subprocesses inherit."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ["JAXSMOOTH_CACHE_DIR"] = directory.name


@pytest.fixture(scope="module", autouse=True)
def clear_compiled_programs():
    """JAX keeps every program of `core`, and hundreds exhaust the memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    """Enable float64, as `core` requires. Other tests run with JAX's default, float32."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
