"""Write the results: bench/results.json, and the tables and chart of docs/benchmarks.md."""

import json
import platform
import re
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import Any

from bench.processes import BENCH_DIRECTORY, CORE_COUNT
from bench.rows import ROWS

RESULTS_PATH = BENCH_DIRECTORY / "results.json"
PAGE_PATH = BENCH_DIRECTORY.parent / "docs" / "benchmarks.md"
START_MARKER, END_MARKER = "<!-- results -->", "<!-- /results -->"
Record = dict[str, Any]


def describe_machine(gpu: str | None) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    hardware = f"{cpu}, {CORE_COUNT} cores" + (f", {gpu}" if gpu else "")
    return f"{hardware}; Python {platform.python_version()}, jax {version('jax')}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]
    size, unit = next((pair for pair in units if seconds >= pair[0]), (1e-9, "ns"))
    return f"{_format_number(seconds / size)} {unit}"


def format_table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summarize_record(name: str, record: Record) -> dict[str, str]:
    baseline, speedup = record["fastest_peer"], record["speedup"]
    ratio = f"{_format_number(speedup)}×" if speedup else ""
    peer_time = format_duration(record["peers"][baseline]["seconds"]) if baseline else ""
    return {
        "row": name,
        "workload": record["workload"],
        "jaxsmooth": format_duration(record["seconds"]),
        "compiling": format_duration(record["compile_seconds"]),
        "fastest peer": f"{baseline}, {peer_time}" if baseline else "",
        "ratio": ratio if record["verified"] else "outputs differ",
    }


def summarize_target(record: Record) -> dict[str, str]:
    """The target and whether it is met, which are printed but not written to the docs."""
    target = record["target_speedup"]
    if not (target or record["target_seconds"]):
        return {}
    return {
        "target": f"{target:g}×" if target else format_duration(record["target_seconds"]),
        "result": "met" if record["target_met"] else "missed",
    }


def write_results(new_records: dict[str, Record]) -> None:
    """Rows that were not run keep their stored results."""
    stored = json.loads(RESULTS_PATH.read_text()) | new_records
    results = {row.name: stored[row.name] for row in ROWS if row.name in stored}
    RESULTS_PATH.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    before, rest = PAGE_PATH.read_text().split(START_MARKER)
    section, after = _format_section(results), rest.split(END_MARKER)[1]
    PAGE_PATH.write_text(f"{before}{START_MARKER}\n\n{section}\n\n{END_MARKER}{after}")
    _draw_chart({name: record for name, record in results.items() if record["speedup"]})


def _format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def _format_peer(name: str, peer: Record) -> str:
    discrepancy = "" if peer["discrepancy"] is None else f" ({peer['discrepancy']:.0e})"
    return f"{name} {format_duration(peer['seconds'])}{discrepancy}"


def _format_section(results: dict[str, Record]) -> str:
    machines: dict[str, list[str]] = {}
    for name, record in results.items():
        machines.setdefault(record["machine"], []).append(name[0])
    peers = [
        {
            "row": name,
            "time (discrepancy)": "; ".join(starmap(_format_peer, record["peers"].items())),
        }
        for name, record in results.items()
        if record["peers"]
    ]
    parts = [
        "![Ratios to the fastest peer](benchmarks.png)",
        format_table([summarize_record(*item) for item in results.items()]),
        *(f"Rows {', '.join(sorted(set(rows)))}: {machine}." for machine, rows in machines.items()),
        "Every peer and reference implementation, with the discrepancy from our outputs:",
        format_table(peers),
    ]
    return "\n\n".join(parts)


def _draw_chart(results: dict[str, Record]) -> None:
    from matplotlib.figure import Figure

    verified = {name: record for name, record in results.items() if record["verified"]}
    labels = [f"{name} ({record['fastest_peer']})" for name, record in verified.items()]
    ratios = [record["speedup"] for record in verified.values()]
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(verified)), layout="constrained")
    axes = figure.subplots()
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#3b76af")
    for index, ratio in enumerate(ratios):
        axes.text(1.1 * max(ratio, 1), index, f"{_format_number(ratio)}×", va="center")
    axes.set(xscale="log", xlabel="times faster than the fastest peer")
    axes.set_xlim(0.8 * min([1, *ratios]), 2 * max([1, *ratios]))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE_PATH.with_suffix(".png"), dpi=110)
