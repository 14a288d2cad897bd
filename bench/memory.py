"""Peak process memory of the largest jobs:  python -m bench.memory"""

import resource

import jaxsmooth as js
from bench import data
from bench.job import time_call
from bench.processes import call_python
from bench.report import format_duration, format_table

# The function, its workload, and its memory limit in GB, excluding the stored replicates.
JOBS = [
    ("measure_large_fit", "one fit of four smooths, n = 10,000,000", 2.0),
    ("measure_many_resamples", "1,000,000 pairs resamples, n = 1,000", 1.5),
    ("measure_large_resamples", "1,000 pairs resamples, n = 1,000,000", 1.5),
]


def measure_large_fit() -> tuple[float, int, int]:
    frame = data.generate_gu_wahba(10_000_000)
    seconds, _ = time_call(lambda: js.fit(data.FOUR_SMOOTHS, frame).fitted)
    return seconds, _get_peak_bytes(), 0


def measure_many_resamples() -> tuple[float, int, int]:
    return _measure_bootstrap(1000, 1_000_000)


def measure_large_resamples() -> tuple[float, int, int]:
    return _measure_bootstrap(1_000_000, 1000)


def _measure_bootstrap(n: int, replicates: int) -> tuple[float, int, int]:
    fit = js.fit(data.ONE_SMOOTH, data.generate_sine(n))
    seconds, _ = time_call(lambda: fit.bootstrap(replicates, scheme="pairs", progress=False))
    # A replicate stores its coefficients, λ, edf and σ.
    return seconds, _get_peak_bytes(), 8 * replicates * (len(fit.coef) + len(fit.lam) + 2)


def _get_peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    rows = []
    for function, workload, limit in JOBS:
        seconds, peak_bytes, result_bytes = call_python(f"memory:{function}")
        rows.append(
            {
                "workload": workload,
                "time": format_duration(seconds),
                "peak": f"{peak_bytes / 1e9:.2f} GB",
                "stored replicates": f"{result_bytes / 1e9:.2f} GB",
                "limit excluding them": f"{limit:g} GB",
                "result": "met" if peak_bytes - result_bytes <= limit * 1e9 else "missed",
            }
        )
    print(format_table(rows))


if __name__ == "__main__":
    main()
