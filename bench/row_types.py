"""The types that describe a row of the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd


@dataclass(frozen=True)
class Peer:
    name: str
    entry_point: str  # "module:function" in bench, or "R:" and an entry of peers.R
    same_model: bool = True  # its outputs are compared with ours
    is_baseline: bool = True  # the speedup is relative to the fastest baseline


@dataclass(frozen=True)
class Row:
    name: str  # its letter, and a word where the letter has several rows
    workload: str
    ours: str  # "module:function" in bench
    formula: str
    data: Callable[[], pd.DataFrame]
    peers: tuple[Peer, ...]
    options: dict[str, Any] = field(default_factory=dict)  # the remaining fields of Job
    speedup: float | None = None  # the target, as a ratio to the fastest baseline...
    seconds: float | None = None  # ...or as a time...
    relative_target: "tuple[float, Row] | None" = None  # ...or as a multiple of another row's time
    tolerance: float = 1e-3  # on outputs, in standard deviations of ours
    timing_scope: Literal["fit", "job", "process"] = "fit"  # what both sides' times cover
    uses_cache: bool = False  # the program cache is a new directory; otherwise it is disabled
    priming_row: "Row | None" = None  # runs first, in another process with the same cache
    gpu: bool = False
