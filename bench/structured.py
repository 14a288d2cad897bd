"""Rows Q and T: crossed and nested factors, and a kinship matrix. Data, jaxsmooth and the peers."""

import subprocess
from io import StringIO

import numpy as np
import pandas as pd

from bench.job import CHECKED_REPLICATES, CHECKED_ROWS, Job, Timing, measure_min_time, time_call

TWO_FACTORS = "y ~ x + (1 | g) + (1 | h)"
THREE_FACTORS = f"{TWO_FACTORS} + (1 | dept)"
MARKER_COUNT = 3000


def generate_crossed(n: int = 50_000, level_counts: tuple[int, int] = (3000, 1000)) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return _add_response(*(rng.integers(0, count, n) for count in level_counts), rng)


def generate_nested(
    n: int = 400_000, level_counts: tuple[int, int] = (100_000, 20_000)
) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    g = rng.permutation(n) % level_counts[0]
    return _add_response(g, rng.integers(0, level_counts[1], level_counts[0])[g], rng)


def load_insteval() -> pd.DataFrame:
    """Lecture evaluations at ETH Zurich, from lme4."""
    return _load_r_data("lme4::InstEval", "y, x = service == 1, g = s, h = d, dept")


def load_chem97() -> pd.DataFrame:
    """Scores of the 1997 A-level chemistry examination, from mlmRev."""
    return _load_r_data("mlmRev::Chem97", "y = score, x = gcsescore, g = school, h = lea")


def generate_lines(n: int = 1500) -> pd.DataFrame:
    """One row for each line of `generate_kinship`, with a trait of heritability 0.5."""
    x = np.random.default_rng(1).normal(size=n)
    data = pd.DataFrame({"x": x, "g": np.arange(n)})
    return data.assign(y=_generate_traits(data, 1)[0])


def generate_kinship(n: int) -> pd.DataFrame:
    markers = _generate_markers(n)
    return pd.DataFrame(markers @ markers.T)


def time_kinship(job: Job) -> Timing:
    """From the matrix to the BLUPs of one trait, or to the fits and tests of many."""
    import jaxsmooth as js

    covariances = {"g": generate_kinship(len(job.data))}
    traits = _generate_traits(job.data, job.replicates)

    def fit_traits() -> np.ndarray:
        if job.replicates == 1:
            return js.fit(job.formula, job.data, covariances=covariances).blup().to_numpy()
        formula = "~" + job.formula.partition("~")[2]
        return js.fit_many(
            formula, job.data, responses=traits, covariances=covariances, progress=False
        )

    first_seconds, fits = time_call(fit_traits)
    seconds = measure_min_time(fit_traits)
    if job.replicates == 1:
        outputs = [js.fit(job.formula, job.data, covariances=covariances).predict(job.check_data)]
    else:
        outputs = fits.predict(job.check_data).to_numpy()[:CHECKED_REPLICATES]
    return Timing(seconds / job.replicates, outputs, max(first_seconds - seconds, 0))


def time_glimix(job: Job) -> Timing:
    """One decomposition, which all traits share, and the mean time of the first few traits."""
    from glimix_core.lmm import LMM
    from numpy_sugar.linalg import economic_qs

    kinship = generate_kinship(len(job.data)).to_numpy()
    traits = _generate_traits(job.data, min(job.replicates, CHECKED_REPLICATES)).to_numpy().T
    fixed, decomposition = np.c_[np.ones(len(kinship)), job.data["x"]], economic_qs(kinship)

    def fit_trait(y: np.ndarray) -> LMM:
        model = LMM(y, fixed, decomposition, restricted=True)
        model.fit(verbose=False)
        return model

    def compute_fitted(y: np.ndarray) -> np.ndarray:
        model = fit_trait(y)
        scaled_residuals = np.linalg.solve(model.covariance(), y - model.mean())
        return (y - model.v1 * scaled_residuals)[:CHECKED_ROWS]

    seconds = measure_min_time(lambda: economic_qs(kinship), 1) / job.replicates
    seconds += measure_min_time(lambda: [fit_trait(y) for y in traits], 1) / len(traits)
    return Timing(seconds, [compute_fitted(y) for y in traits])


def time_glmm(job: Job) -> Timing:
    import glmm

    data = job.data.astype({name: str for name in job.data if name not in ("x", "y")})

    def fit_model() -> "glmm.Fit":
        return glmm.fit(data, job.formula, satterthwaite=False)

    return Timing(measure_min_time(fit_model), [np.asarray(fit_model().fitted)[:CHECKED_ROWS]])


def _add_response(g: np.ndarray, h: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    x, noise = rng.normal(size=(2, len(g)))
    effects = rng.normal(size=g.max() + 1)[g] + 0.5 * rng.normal(size=h.max() + 1)[h]
    return pd.DataFrame({"x": x, "g": g, "h": h, "y": 1 + 0.5 * x + effects + noise})


def _load_r_data(name: str, columns: str) -> pd.DataFrame:
    script = f"write.csv(data.matrix(with({name}, data.frame({columns}))), row.names = FALSE)"
    return pd.read_csv(StringIO(subprocess.check_output(["Rscript", "-e", script], text=True)))


def _generate_markers(n: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    genotypes = rng.binomial(2, rng.uniform(0.1, 0.9, MARKER_COUNT), (n, MARKER_COUNT))
    return (genotypes - genotypes.mean(axis=0)) / genotypes.std(axis=0) / np.sqrt(MARKER_COUNT)


def _generate_traits(data: pd.DataFrame, count: int) -> pd.DataFrame:
    """The first traits do not depend on `count`."""
    draws = np.random.default_rng(2).normal(size=(count, MARKER_COUNT + len(data))).T
    genetic = _generate_markers(len(data)) @ draws[:MARKER_COUNT]
    return pd.DataFrame(1 + data[["x"]].to_numpy() + genetic + draws[MARKER_COUNT:])
