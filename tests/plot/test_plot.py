"""Plots draw the values that the fit reports. Unpenalized models reduce compilation time."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.text import Text

import jaxsmooth as js
from jaxsmooth import plot

MCYCLE = js.datasets.load("mcycle")
NAMES = ["$x$", "<script>", "_a"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def spline():
    return js.fit("accel ~ s(times, k=20)", MCYCLE)


@pytest.fixture(scope="module")
def ridge():
    return js.ridge("`stack.loss` ~ .", js.datasets.load("stackloss"), estimator="silvapulle")


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 200
    x, z, w = rng.uniform(size=n), rng.lognormal(size=n), rng.normal(size=n)
    y = np.sin(6 * x) + np.log(z) + rng.normal(size=n) / 3
    when = pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + pd.to_timedelta(400 * x, "D")
    frame = pd.DataFrame({"x": x, "z": z, "w": w, "y": y, "when": when, "g": rng.choice(NAMES, n)})
    return frame.assign(wait=pd.to_timedelta(20 * x, "h"))


def get_collections(ax, kind):
    return [collection for collection in ax.collections if isinstance(collection, kind)]


def get_band_limits(ax, x):
    """The lower and upper edge of the first band, at the grid points `x`."""
    edges = pd.DataFrame(get_collections(ax, PolyCollection)[0].get_paths()[0].vertices).groupby(0)[
        1
    ]
    return np.column_stack([edges.min()[x], edges.max()[x]])


def get_texts(ax):
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=30)
    return {text.get_text().strip() for text in ax.figure.findobj(Text)}


@pytest.mark.parametrize("band", ["confidence", "prediction"])
def test_curve_shows_the_data_and_the_fits_interval(spline, band):
    _, ax = pyplot.subplots()
    assert spline.plot(ax=ax, band=band, level=0.8) is ax
    x, y = ax.lines[0].get_data()
    expected = spline.interval({"times": x}, band, 0.8)
    np.testing.assert_allclose(y, expected["estimate"])
    np.testing.assert_allclose(get_band_limits(ax, x), expected[["lower", "upper"]])
    np.testing.assert_array_equal(get_collections(ax, PathCollection)[0].get_offsets(), MCYCLE)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("times", "accel")


def test_overlay_labels_are_plain_text(spline):
    ax = plot.curve({"_a": spline, r"$\bad$": spline})
    assert {"_a", r"\$\bad\$"} <= get_texts(ax)
    assert len(plot.curve([spline, spline]).get_legend().get_texts()) == 2


def test_each_level_has_a_curve_over_its_range(data):
    fit = js.fit("y ~ g * x", data)
    ax = fit.plot()
    for line, (level, rows) in zip(ax.lines, data.groupby("g"), strict=True):
        x, y = line.get_data()
        assert (x[0], x[-1]) == (rows["x"].min(), rows["x"].max())
        np.testing.assert_allclose(y, np.polyval(np.polyfit(rows["x"], rows["y"], 1), x))
        assert level.replace("$", r"\$") in get_texts(ax)


def test_time_is_drawn_as_time(data):
    ax = js.fit("y ~ s(when, k=20)", data).plot()
    limits = dates.date2num([data["when"].min(), data["when"].max()])
    np.testing.assert_allclose(ax.lines[0].get_xydata()[[0, -1], 0], limits, atol=1e-6, rtol=0)
    assert limits[0] - 30 < ax.get_xlim()[0] and "2021" in get_texts(ax)
    ax = js.fit("y ~ s(wait, k=20)", data).plot("terms")
    assert ax.get_xlabel() == "wait (hours)"
    assert ax.lines[0].get_xdata()[-1] == pytest.approx(20 * data["x"].max())


def test_a_logged_variable_gets_a_log_axis(data):
    fit = js.fit("y ~ s(log(z), k=20)", data)
    assert (fit.plot().get_xscale(), fit.plot("terms").get_xlabel()) == ("log", "log(z)")


def test_partial_effects_of_every_kind_of_term(data):
    formula = "y ~ s(log(z), k=4, by=g) + te(when, w, k=3) + g + z + I(z^2) + g:w:z"
    fit = js.fit(formula, data, lam=1.0)
    smooth, surface, factor, numeric, interaction = fit.plot()

    for line, level in zip(smooth.lines, NAMES, strict=False):
        x, y = line.get_data()
        expected = fit.interval({"z": np.exp(x)}, term=f"s(log(z)):g[{level}]")
        np.testing.assert_allclose(y, expected["estimate"], atol=1e-9)
        if level == NAMES[0]:
            np.testing.assert_allclose(get_band_limits(smooth, x), expected[["lower", "upper"]])

    contours, outlines = surface.collections
    middle = len(outlines.levels) // 2
    day, w = outlines.get_paths()[middle].vertices.T
    on_contour = fit.interval({"when": dates.num2date(day), "w": w}, term="te(when,w)")
    np.testing.assert_allclose(on_contour["estimate"], outlines.levels[middle], atol=0.002)
    days = np.concatenate([path.vertices[:, 0] for path in contours.get_paths()])
    limits = dates.date2num([data["when"].min(), data["when"].max()])
    np.testing.assert_allclose([surface.get_xlim(), (days.min(), days.max())], [limits, limits])

    contrasts = [0, *fit.coef[["g[T.<script>]", "g[T._a]"]]]
    np.testing.assert_allclose(factor.lines[0].get_xdata(), contrasts)
    z, effect = numeric.lines[0].get_data()
    np.testing.assert_allclose(
        np.polyfit(z, effect, 2)[:2], fit.coef.filter(regex=r"^(z|I\()")[::-1]
    )
    assert r"g[\$x\$]:w:z" in get_texts(interaction)

    conditional = fit.plot(x="z", by="g", band=None)
    z, mean = conditional.lines[0].get_data()
    reference = {"when": data["when"].median(), "w": data["w"].median(), "g": NAMES[0]}
    np.testing.assert_allclose(mean, fit.predict(pd.DataFrame({"z": z, **reference})), atol=1e-6)
    assert not get_collections(conditional, PathCollection)


def test_partial_residuals_and_simultaneous_band(spline):
    ax = spline.plot(term="s(times)", points=True, band="simultaneous")
    points = get_collections(ax, PathCollection)[0].get_offsets()
    np.testing.assert_allclose(points[:, 1], MCYCLE["accel"] - spline.coef["Intercept"], atol=0.1)
    x = ax.lines[0].get_xdata()
    expected = spline.interval({"times": x}, "simultaneous", term="s(times)")
    np.testing.assert_allclose(get_band_limits(ax, x), expected[["lower", "upper"]], atol=1e-6)


def test_mixed_model():
    fit = js.fit("Reaction ~ Days + (Days | Subject)", js.datasets.load("sleepstudy"))
    population, *subjects = fit.plot().lines
    assert population.get_ydata()[0] == pytest.approx(251.405, abs=1e-3)  # lme4's intercept
    intercepts = [line.get_ydata()[0] - population.get_ydata()[0] for line in subjects]
    np.testing.assert_allclose(intercepts, fit.blup()["Intercept"])
    first, second = fit.plot("blups")
    order = [int(label.get_text()) for label in second.get_yticklabels()]
    np.testing.assert_allclose(second.lines[0].get_xdata(), fit.blup()["Days"][order])
    assert (np.diff(first.lines[0].get_xdata()) < 0).all()


def test_binomial_curve_is_a_probability(data):
    fit = js.fit("high ~ x", data.assign(high=data["y"] > 0), family="binomial")
    ax = fit.plot()
    edges = get_band_limits(ax, ax.lines[0].get_xdata())
    assert 0 < edges.min() < 0.3 and 0.7 < edges.max() < 1
    assert fit.plot("residuals")[0].get_ylabel() == "deviance residual"


def test_criterion_is_minimal_at_the_marked_lambda(spline):
    scores, marked = spline.plot("criterion").lines
    lam, values = scores.get_data()
    assert abs(np.log(lam[np.argmin(values)] / marked.get_xdata()[0])) <= np.log(lam[1] / lam[0])


def test_residual_checks(spline):
    against_fit, size, normal, histogram = spline.plot("residuals")
    points = [
        get_collections(ax, PathCollection)[0].get_offsets() for ax in (against_fit, size, normal)
    ]
    np.testing.assert_allclose(points[0], np.column_stack([spline.fitted, spline.residuals]))
    np.testing.assert_allclose(points[1][:, 1], spline.residuals.abs())
    np.testing.assert_allclose(points[2][:, 1], np.sort(spline.residuals))
    assert histogram.patches[0].get_data().values.sum() == len(MCYCLE)


def test_ridge_trace_and_outliers(ridge):
    line = ridge.plot().lines[0]
    np.testing.assert_allclose(line.get_ydata(), ridge.trace(line.get_xdata())[line.get_label()])
    response, _, weights = ridge.plot("outliers")
    assert sorted(response.lines[-1].get_ydata()) == [37, 37, 42]  # R's boxplot(stack.loss)$out
    np.testing.assert_allclose(weights.collections[0].get_offsets()[:, 1], ridge.robust_weights)
    assert weights.texts[0].get_text() == "20"
    assert len(ridge.plot("residuals")) == 4 and len(ridge.plot(kind="curve", x="Air.Flow").lines)
    np.testing.assert_allclose(
        ridge.plot("coefficients").lines[0].get_xdata(), ridge.interval()["estimate"][1:]
    )


def test_bootstrap(spline):
    boot = spline.bootstrap(200)
    ax = boot.plot()
    x = ax.lines[0].get_xdata()
    np.testing.assert_allclose(
        get_band_limits(ax, x), boot.interval({"times": x})[["lower", "upper"]]
    )
    edf, lam = boot.plot(names=["edf", "penalty: s(times)"])
    low, high, estimate = (line.get_xdata()[0] for line in edf.lines)
    assert estimate == spline.edf and np.mean((low <= boot.edf) & (boot.edf <= high)) == 0.95
    assert lam.lines[-1].get_xdata()[0] == pytest.approx(np.log10(spline.lam.iloc[0]))
    labels = [ax.get_xlabel() for ax in boot.plot("distributions")]
    assert labels == ["Intercept", "edf", "sigma"]


def test_many_rows_give_a_small_figure_with_their_outlier():
    x, y = np.random.default_rng(0).normal(size=(2, 200_000))
    y[123_456] = 50
    fit = js.fit("y ~ x", {"x": x, "y": y})
    for ax in (fit.plot(), fit.plot("residuals")[2]):
        assert get_collections(ax, PathCollection)[0].get_offsets()[:, 1].max() > 49
        assert ax.get_title("right").endswith("of 200,000 rows")
        ax.figure.savefig(file := io.BytesIO(), format="pdf")
        assert file.tell() < 300_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "residual"}, "'residuals'"),
        ({"x": "time"}, "'times'"),
        ({"term": "s(time)"}, r"'s\(times\)'"),
        ({"band": "both"}, "'simultaneous'"),
        ({"kind": "outliers"}, "huber"),
        ({"kind": "residuals", "ax": [None]}, "4 panel"),
    ],
)
def test_bad_options_list_the_choices(spline, options, message):
    with pytest.raises(ValueError, match=message):
        spline.plot(**options)


def test_difference_smooths_have_no_curve_for_the_first_level():
    fit = js.load(Path(__file__).parents[1] / "saved" / "format-2" / "ordered.jaxsmooth").fit
    ax = fit.plot("terms", term="s(x):dose", points=True)
    assert ax.get_legend_handles_labels()[1] == ["mid", "hi"]
    assert fit.plot("curve").get_legend_handles_labels()[1] == ["lo", "mid", "hi"]
