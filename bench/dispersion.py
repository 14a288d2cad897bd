"""Row V's dispersion model, and Huber's smooth under unequal noise:  python -m bench.dispersion"""

from functools import partial

import numpy as np
import pandas as pd

from bench.job import CHECKED_ROWS, Job, Timing, measure_min_time
from bench.row_types import Peer, Row

FORMULA, DISPERSION = "y ~ s(x, k=10)", "~ s(x, k=5)"  # gamrs's default sizes
DATA_SET_COUNT = 150


def generate_unequal_noise(row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.uniform(size=row_count)
    sigma = np.exp(np.cos(3 * x) - 1)
    return pd.DataFrame({"x": x, "y": np.sin(2 * np.pi * x) + sigma * rng.normal(size=row_count)})


def time_fit(job: Job) -> Timing:
    import jaxsmooth as js

    fit = partial(js.fit, job.formula, job.data, dispersion=DISPERSION)
    fitted = fit().fitted.to_numpy()[:CHECKED_ROWS]
    return Timing(measure_min_time(fit), [fitted])


def time_gamrs(job: Job) -> Timing:
    """It alternates two fits, so its smoothing parameters are not those of `gaulss`."""
    import gamrs

    fit = partial(gamrs.fit_gaulss, job.data[["x"]].to_numpy(), job.data["y"].to_numpy())
    return Timing(measure_min_time(fit), [])


def measure_huber(low_sd: float, row_count: int = 200) -> pd.Series:
    """The default Huber smooth, with noise of sd `low_sd` on 60% of x and 1 elsewhere."""
    import jaxsmooth as js

    rng, results = np.random.default_rng(0), []
    for _ in range(DATA_SET_COUNT):
        x = rng.uniform(size=row_count)
        truth, is_low = np.sin(2 * np.pi * x), x < 0.6
        data = {"x": x, "y": truth + np.where(is_low, low_sd, 1) * rng.normal(size=row_count)}
        fit = js.fit("y ~ s(x)", data, family="huber")
        interval = fit.interval(data)
        is_covered = (interval.lower < truth) & (truth < interval.upper)
        results.append(
            {
                "huber_mse": np.mean((fit.fitted - truth) ** 2),
                "gaussian_mse": np.mean((js.fit("y ~ s(x)", data).fitted - truth) ** 2),
                "low_noise_coverage": is_covered[is_low].mean(),
                "high_noise_coverage": is_covered[~is_low].mean(),
                "smooth_scale": np.ptp(fit.predict_sigma()) > 0,
            }
        )
    return pd.DataFrame(results).mean()


ROWS = (
    Row(
        "V-dispersion",
        "one fit with a smooth mean and log σ; n = 5,000",
        "dispersion:time_fit",
        FORMULA,
        partial(generate_unequal_noise, 5000),
        (Peer("gamrs", "dispersion:time_gamrs", same_model=False),),
        speedup=2,
    ),
)

if __name__ == "__main__":
    for sd in (0.1, 0.02, 1.0):
        print(sd, measure_huber(sd).round(4).to_dict())
