"""Subject curves and adaptive smooths against mgcv, and shape constraints against scam.

python -m bench.curve_accuracy mgcv|scam [path of Rscript]
"""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsmooth as js

ROW_COUNT, REPLICATE_COUNT, NOISE_LEVELS = 200, 20, (0.1, 0.3)
SCAM_BASES = {"increasing": "mpi", "convex": "cx"}
CURVES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "line": ("increasing", lambda x: x),
    "logarithm": ("increasing", lambda x: np.log1p(20 * x) / 3),
    "cubic": ("increasing", lambda x: 4 * (x - 0.5) ** 3),
    "hinge": ("increasing", lambda x: 4 * np.maximum(x - 0.5, 0) ** 2),
    "sigmoid": ("increasing", lambda x: 1 / (1 + np.exp(-16 * (x - 0.25)))),
    "step": ("increasing", lambda x: 1 / (1 + np.exp(-40 * (x - 0.5)))),
    "parabola": ("convex", lambda x: 4 * (x - 0.5) ** 2),
    "exponential": ("convex", lambda x: np.exp(4 * x - 4)),
    "absolute value": ("convex", lambda x: 2 * np.abs(x - 0.5)),
}


def run_peer(peer: str, directory: Path, rscript: str) -> None:
    subprocess.run([rscript, Path(__file__).with_suffix(".R"), peer, directory], check=True)


def compare_with_mgcv(directory: Path, rscript: str) -> pd.DataFrame:
    """The differences from `gam`. A negative one in REML is a better optimum."""
    run_peer("mgcv", directory, rscript)
    rows = {}
    for path in sorted(directory.glob("*.csv")):
        data = pd.read_csv(path)
        fit = js.fit(data["formula"][0], data)
        rows[path.stem] = {
            "fitted / sd(y)": (fit.fitted - data["fitted"]).abs().max() / data["y"].std(),
            "edf": fit.edf - data["edf"][0],
            "reml": -fit.loglik - data["reml"][0],
            "status": fit.status,
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def compare_with_scam(directory: Path, rscript: str) -> pd.DataFrame:
    """Our root mean squared error relative to scam's, and the coverage of our 95% intervals."""
    rng, frames = np.random.default_rng(1), []
    cases = itertools.product(CURVES.items(), NOISE_LEVELS, range(REPLICATE_COUNT))
    for replicate, ((curve, (constraint, compute_mean)), noise, _) in enumerate(cases):
        x = rng.uniform(size=ROW_COUNT)
        frame = pd.DataFrame({"x": x, "truth": compute_mean(x), "curve": curve, "noise": noise})
        frame["y"] = frame["truth"] + rng.normal(0, noise, ROW_COUNT)
        table = js.fit(f'y ~ s(x, constraint="{constraint}")', frame).interval(frame)
        frame["coverage"] = 1.0 * frame["truth"].between(table["lower"], table["upper"])
        basis = SCAM_BASES[constraint]
        frames.append(frame.assign(ours=table["estimate"], replicate=replicate, basis=basis))
    pd.concat(frames).to_csv(directory / "simulated.csv", index=False)
    run_peer("scam", directory, rscript)
    data = pd.read_csv(directory / "simulated.csv")
    data[["ours", "scam"]] = data[["ours", "scam"]].sub(data["truth"], axis=0) ** 2
    means = data.groupby(["curve", "noise"], sort=False)[["ours", "scam", "coverage"]].mean()
    return means[["coverage"]].assign(error_ratio=np.sqrt(means["ours"] / means["scam"]))


if __name__ == "__main__":
    compare = {"mgcv": compare_with_mgcv, "scam": compare_with_scam}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as output_directory:
        print(compare(Path(output_directory), [*sys.argv, "Rscript"][2]).to_string())
