"""Small published data sets, as R distributes them, for examples and tests."""

from __future__ import annotations

from importlib import resources

import pandas as pd

__all__ = ["load", "names", "source"]

_SOURCES = {
    "cbpp": (
        "New cases of pleuropneumonia (incidence) among the cattle (size) of 15 herds in up to "
        "four periods. Lesnoff, M. et al. (2004), Within-herd spread of contagious bovine "
        "pleuropneumonia in Ethiopian highlands, Preventive Veterinary Medicine 64, 27-40. "
        "From the R package lme4."
    ),
    "longley": (
        "Seven collinear series on the US economy, 1947 to 1962. Longley, J. W. (1967), An "
        "appraisal of least-squares programs from the point of view of the user, Journal of the "
        "American Statistical Association 62, 819-841. From the R package datasets, whose units "
        "differ from the paper's by powers of ten."
    ),
    "mcycle": (
        "Head acceleration (accel, g) against time after impact (times, ms) in a simulated "
        "motorcycle crash. Silverman, B. W. (1985), Some aspects of the spline smoothing approach "
        "to non-parametric curve fitting, Journal of the Royal Statistical Society B 47, 1-52. "
        "From the R package MASS."
    ),
    "oats": (
        "Yield of three varieties of oats on whole plots, at four levels of nitrogen (cwt per "
        "acre) on subplots, in six blocks. Yates, F. (1935), Complex experiments, Journal of the "
        "Royal Statistical Society Supplement 2, 181-247. From the R package MASS, whose columns "
        "are named B, V, N and Y."
    ),
    "sleepstudy": (
        "Mean reaction time (Reaction, ms) of 18 subjects on ten days of a study of restricted "
        "sleep. Belenky, G. et al. (2003), Patterns of performance degradation and restoration "
        "during sleep restriction and subsequent recovery: a sleep dose-response study, Journal "
        "of Sleep Research 12, 1-12. From the R package lme4."
    ),
    "stackloss": (
        "Ammonia lost (stack.loss) on 21 days at a plant that oxidises it to nitric acid. "
        "Brownlee, K. A. (1965), Statistical Theory and Methodology in Science and Engineering, "
        "2nd edition, Wiley, 491-500. From the R package datasets."
    ),
}
_CATEGORICAL_COLUMNS = {"cbpp": ["herd", "period"], "sleepstudy": ["Subject"]}


def names() -> list[str]:
    """List the bundled data sets.

    Returns:
        The names that `load` and `source` accept.
    """
    return list(_SOURCES)


def load(name: str) -> pd.DataFrame:
    """Read a bundled data set.

    Args:
        name: One of `names()`.

    Returns:
        A new DataFrame with R's column names. Its factors have a categorical dtype.
    """
    _check_name(name)
    with resources.files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        frame = pd.read_csv(file)
    return frame.astype(dict.fromkeys(_CATEGORICAL_COLUMNS.get(name, []), "category"))


def source(name: str) -> str:
    """Describe a bundled data set.

    Args:
        name: One of `names()`.

    Returns:
        A summary of its contents, and its citation.
    """
    _check_name(name)
    return _SOURCES[name]


def _check_name(name: str) -> None:
    if name not in names():
        raise ValueError(f"There is no data set {name!r}. Choose from: {', '.join(names())}.")
