"""Run a job with one of the peers in peers.R."""

import json
import re
import tempfile
from dataclasses import asdict
from pathlib import Path

from bench.job import CHECKED_ROWS, Job, Timing
from bench.processes import call_r


def to_mgcv_formula(formula: str) -> str:
    """Add `bs="cr"` to smooths without `bs`, because mgcv's default basis differs."""
    return re.sub(r"\bs\((?![^)]*bs=)([^)]*)\)", r's(\1, bs="cr")', formula)


def time_peer(peer: str, job: Job, once: bool) -> Timing:
    samples = {f"sample{i}": sample for i, sample in enumerate(job.samples)}
    description = {
        "formula": to_mgcv_formula(job.formula),
        "family": job.family,
        "method": job.method,
        "scheme": job.scheme,
        "models": [
            asdict(model) | {"formula": to_mgcv_formula(model.formula)} for model in job.models
        ],
        "k": job.k if "k=" in job.formula else None,
        "columns": list(job.data),
        "predictors": job.predictors,
        "samples": list(samples),
        "checked_rows": CHECKED_ROWS,
        "once": once,
    }
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "job.json").write_text(json.dumps(description))
        for name, frame in ({"data": job.data} | samples).items():
            frame[list(job.data)].to_numpy(float).T.tofile(Path(directory, name))
        call_r("peers.R", peer, directory)
        return Timing(**json.loads(Path(directory, "result.json").read_text()))
