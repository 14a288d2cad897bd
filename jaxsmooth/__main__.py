"""`python -m jaxsmooth`: the library's two methods on bundled data, and the bootstrap's speed."""

import time

import pandas as pd

import jaxsmooth as js

SPLINE_FORMULA = 'accel ~ s(times, bs="trunc")'
RIDGE_FORMULA = "stack.loss ~ Air.Flow + Water.Temp + Acid.Conc."
REPLICATES = 10_000


def print_comparison(title: str, comparison: pd.DataFrame) -> None:
    cells = comparison.map(lambda value: f"{value:.6g}" if isinstance(value, float) else value)
    print(f"{title}\n{cells.rename_axis(None).T.to_string()}\n", flush=True)


def time_bootstrap(fit: js.Fit) -> None:
    started_at = time.perf_counter()
    fit.bootstrap(1)
    compiled_at = time.perf_counter()
    boot = fit.bootstrap(REPLICATES, progress=False)
    seconds = time.perf_counter() - compiled_at
    lower, upper = pd.Series(boot.edf).quantile([0.025, 0.975])
    print(
        f"{REPLICATES:,} {boot.scheme} bootstrap refits, each choosing lambda by REML: "
        f"{seconds:.2f} s, {REPLICATES / seconds:,.0f} fits per second\n"
        f"Compiling took {compiled_at - started_at:.1f} s more, once. "
        f"95% of the refits have an edf from {lower:.1f} to {upper:.1f}.\n",
        flush=True,
    )


def main() -> None:
    mcycle, stackloss = js.datasets.load("mcycle"), js.datasets.load("stackloss")
    blup, gcv = js.fit(SPLINE_FORMULA, mcycle), js.fit(SPLINE_FORMULA, mcycle, method="gcv")
    print_comparison(
        f"A penalized spline as a mixed model, on mcycle: {SPLINE_FORMULA}",
        js.compare(BLUP=blup, GCV=gcv),
    )
    time_bootstrap(blup)
    ridge_fits = {
        "least squares": js.ridge(RIDGE_FORMULA, stackloss, k=0),
        "ridge": js.ridge(RIDGE_FORMULA, stackloss),
        "M-estimate": js.ridge(RIDGE_FORMULA, stackloss, k=0, estimator="silvapulle"),
        "robust ridge": js.ridge(RIDGE_FORMULA, stackloss, estimator="silvapulle"),
    }
    print_comparison(
        f"Ridge and robust ridge regression, on stackloss: {RIDGE_FORMULA}",
        js.compare(**ridge_fits),
    )


if __name__ == "__main__":
    main()
