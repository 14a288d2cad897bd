"""Run each measurement in a subprocess, so that measurements share no caches or threads."""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

BENCH_DIRECTORY = Path(__file__).parent
CORE_COUNT = len(os.sched_getaffinity(0))
CPU_ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}
SINGLE_THREAD_ENVIRONMENT = {
    f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "OPENBLAS", "MKL", "RAYON")
}
# The first two stop OpenBLAS from choosing its kernels; the last would hide compile time.
EXCLUDED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR")
CACHE_VARIABLE = "JAXSMOOTH_CACHE_DIR"  # an empty value disables jaxsmooth's program cache


def run_command(command: list[Any], environment: dict[str, str]) -> None:
    inherited = {
        name: value for name, value in os.environ.items() if name not in EXCLUDED_VARIABLES
    }
    variables = inherited | {CACHE_VARIABLE: ""} | environment
    subprocess.run(command, env=variables, cwd=BENCH_DIRECTORY.parent, check=True)


def call_python(
    entry_point: str, *arguments: Any, environment: dict[str, str] = CPU_ENVIRONMENT
) -> Any:
    """Call `entry_point`, a "module:function" in bench, in a subprocess and return its result."""
    with tempfile.TemporaryDirectory() as directory:
        exchange_path = Path(directory, "exchange.pickle")
        exchange_path.write_bytes(pickle.dumps(arguments))
        run_command(
            [sys.executable, "-m", "bench.processes", f"bench.{entry_point}", exchange_path],
            environment,
        )
        return pickle.loads(exchange_path.read_bytes())


def call_r(script: str, *arguments: Any) -> None:
    run_command(["Rscript", BENCH_DIRECTORY / script, *arguments], SINGLE_THREAD_ENVIRONMENT)


if __name__ == "__main__":
    path = Path(sys.argv[2])
    result = pkgutil.resolve_name(sys.argv[1])(*pickle.loads(path.read_bytes()))
    path.write_bytes(pickle.dumps(result))
