"""The cost of ten times the rows, replicates or groups:  python -m bench.scaling"""

from collections.abc import Callable

from bench import data
from bench.job import Job
from bench.processes import call_python
from bench.report import format_duration, format_table

MAX_TIME_RATIO = 12

# The scaled dimension, its initial size, and a function from a size to a Job.
SWEEPS: list[tuple[str, int, Callable[[int], Job]]] = [
    ("rows, one smooth", 100_000, lambda n: Job(data.ONE_SMOOTH, data.generate_sine(n))),
    ("rows, four smooths", 100_000, lambda n: Job(data.FOUR_SMOOTHS, data.generate_gu_wahba(n))),
    (
        "rows, 1,000 pairs resamples",
        5000,
        lambda n: Job(data.ONE_SMOOTH, data.generate_sine(n), scheme="pairs", replicates=1000),
    ),
    (
        "wild resamples",
        20_000,
        lambda count: Job(data.ONE_SMOOTH, data.generate_sine(), scheme="wild", replicates=count),
    ),
    (
        "pairs resamples",
        5000,
        lambda count: Job(data.ONE_SMOOTH, data.generate_sine(), scheme="pairs", replicates=count),
    ),
    (
        "groups of ten rows, random intercept",
        10_000,
        lambda group_count: Job(
            data.RANDOM_INTERCEPT, data.generate_grouped(10 * group_count, group_count)
        ),
    ),
    (
        "groups of ten rows, random slope",
        10_000,
        lambda group_count: Job(
            data.RANDOM_SLOPE, data.generate_grouped(10 * group_count, group_count)
        ),
    ),
]


def _time_job(job: Job) -> float:
    return (
        call_python("ours:time_bootstrap" if job.scheme else "ours:time_fit", job).seconds
        * job.replicates
    )


def main() -> None:
    rows = []
    for dimension, size, make_job in SWEEPS:
        small, large = _time_job(make_job(size)), _time_job(make_job(10 * size))
        rows.append(
            {
                "dimension": dimension,
                "from": f"{size:,}",
                "time": format_duration(small),
                "at ten times the size": format_duration(large),
                "ratio": f"{large / small:.1f}",
                f"at most {MAX_TIME_RATIO}": "met" if large <= MAX_TIME_RATIO * small else "missed",
            }
        )
    print(format_table(rows))


if __name__ == "__main__":
    main()
