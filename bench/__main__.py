"""Time jaxsmooth and its peers, compare their outputs, and update docs/benchmarks.md."""

import argparse
import compileall
from dataclasses import replace

from bench import measure, report
from bench.processes import BENCH_DIRECTORY, call_python
from bench.rows import ROWS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    names = [row.name for row in ROWS]
    parser.add_argument("rows", nargs="*", help=f"prefixes of: {', '.join(names)}")
    parser.add_argument("--ours", action="store_true", help="time jaxsmooth only; write nothing")
    parser.add_argument("--gpu", action="store_true", help="with --ours, run every row on the GPU")
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs of each side")
    arguments = parser.parse_args()
    for prefix in arguments.rows:
        if not any(name.startswith(prefix) for name in names):
            parser.error(f"no row starts with {prefix!r}; choose from {', '.join(names)}")

    compileall.compile_dir(BENCH_DIRECTORY.parent / "jaxsmooth", quiet=1)  # as an installer does
    rows = [row for row in ROWS if row.name.startswith(tuple(arguments.rows) or "")]
    if arguments.gpu and arguments.ours:
        rows = [replace(row, gpu=True) for row in rows]
    gpu = call_python("ours:get_gpu_name", environment={}) if any(row.gpu for row in rows) else None
    for row in rows:
        if row.gpu and not gpu:
            print(f"{row.name}: skipped, since JAX finds no GPU")
            continue
        job = measure.make_job(row)
        if arguments.ours:
            timing = measure.time_ours(row, job)
            compile_time = report.format_duration(timing.compile_seconds) or "included"
            run_time = report.format_duration(timing.seconds)
            print(f"{row.name}: {run_time}, compiling {compile_time}", flush=True)
            continue
        record = measure.compare_with_peers(row, job, arguments.rounds)
        record["machine"] = report.describe_machine(gpu if row.gpu else None)
        report.write_results({row.name: record})
        cells = report.summarize_record(row.name, record) | report.summarize_target(record)
        print("; ".join(f"{name}: {cell}" for name, cell in cells.items() if cell), flush=True)


if __name__ == "__main__":
    main()
