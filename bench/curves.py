"""Subject curves, adaptive smooths and shape constraints, against mgcv."""

from functools import partial

import numpy as np
import pandas as pd

from bench.row_types import Peer, Row

CURVES = 'y ~ s(x, k=10) + s(x, g, bs="fs", xt="cr", k=10)'
GAM, BAM = Peer("gam", "R:gam"), Peer("bam", "R:bam")
BAM_DISCRETE = Peer("bam(discrete=TRUE)", "R:bam_discrete", same_model=False)


def generate_subjects(subject_count: int, visit_count: int = 20) -> pd.DataFrame:
    """A sine wave, plus a random level, slope and wave for each subject `g`."""
    rng, n = np.random.default_rng(0), subject_count * visit_count
    x, g = rng.uniform(size=n), np.arange(n) % subject_count
    level, slope, wave = rng.normal(0, 0.5, (3, subject_count))[:, g]
    mean = np.sin(6 * x) + level + slope * x + wave * np.cos(7 * x)
    return pd.DataFrame({"x": x, "g": g, "y": mean + rng.normal(0, 0.3, n)})


def generate_step(n: int = 500) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.uniform(size=n)
    return pd.DataFrame({"x": x, "y": 1 / (1 + np.exp(20 - 40 * x)) + rng.normal(0, 0.2, n)})


def _build_curves_row(subject_count: int, peers: tuple[Peer, ...] = (), **targets: object) -> Row:
    return Row(
        f"Z-fs-{subject_count}",
        f"a curve for each of {subject_count:,} subjects; 20 rows each",
        "ours:time_fit",
        CURVES,
        partial(generate_subjects, subject_count),
        peers,
        **targets,  # type: ignore[arg-type]
    )


_SMALL = _build_curves_row(100, (BAM, BAM_DISCRETE), speedup=10)
ROWS = (
    _SMALL,
    _build_curves_row(1000, relative_target=(12, _SMALL)),
    Row(
        "Z-fs-bootstrap",
        "500 parametric resamples of subject curves; 30 subjects",
        "ours:time_bootstrap",
        CURVES,
        partial(generate_subjects, 30),
        (BAM, BAM_DISCRETE),
        {"scheme": "parametric", "replicates": 500},
        speedup=10,
    ),
    Row(
        "Z-ad-bootstrap",
        "500 wild resamples of an adaptive smooth; n = 500",
        "ours:time_bootstrap",
        'y ~ s(x, bs="ad", k=40)',
        generate_step,
        (GAM, BAM, BAM_DISCRETE),
        {"scheme": "wild", "replicates": 500},
        speedup=10,
    ),
)
