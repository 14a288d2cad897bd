"""The bootstrap of weighted least squares, for which every result has a closed form."""

import dataclasses
import pickle
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial
from scipy import stats

from jaxsmooth.batch import sizes
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.fitting.linearization import Linearization
from jaxsmooth.fitting.protocols import FittedModel, LinearMap, Replication
from jaxsmooth.models.base import BaseFit
from jaxsmooth.runtime.padding import get_padded_size, pad_rows
from jaxsmooth.runtime.programs import get_program
from jaxsmooth.serialization.storage import Saved, load

N = 60
_generator = np.random.default_rng(3)
DATA = pd.DataFrame({"x": _generator.exponential(size=N), "w": _generator.uniform(0.5, 2, N)})
DATA = DATA.assign(y=1 + 2 * DATA["x"] + _generator.normal(size=N), g=np.arange(N) % 12)
DATA.index += 100
NEW = pd.DataFrame({"x": np.linspace(0, 4, 9)})


def _refit_line(design, weights, y, counts, targets=None):
    (a, b), (_, d) = (design.T * weights * counts) @ design
    determinant = a * d - b * b
    inverse = jnp.array([[d, -b], [-b, a]]) / determinant
    coef = inverse @ design.T @ (weights * counts * y)
    sigma = jnp.sqrt((weights * counts) @ (y - design @ coef) ** 2 / (counts.sum() - 2))
    status = jnp.where(determinant > 0, Status.CONVERGED, Status.RANK_DEFICIENT)
    record = {"parameters": coef, "lam": jnp.zeros(1), "edf": 2.0, "sigma": sigma, "status": status}
    if targets is not None:
        record["se"] = sigma * jnp.sqrt(jnp.sum(targets @ inverse * targets, axis=1))
    return record | {"components": sigma[None]}


def _simulate(fitted, noise_sd, key):
    return fitted + noise_sd * jax.random.normal(key, fitted.shape)


class LineModel(FittedModel):
    """y on x by NumPy. `changes` override fields of the `Replication`, to imitate other models."""

    has_additive_errors, edf, status = True, 2.0, "converged"

    def __init__(self, data, formula, inverse_link, changes):
        self.encoder, self.frame = Encoder.from_data(formula, data, "w")
        self._inverse_link, self._changes = inverse_link, changes
        self.parameters, self.sigma, self.inverse = self.solve(self.frame)

    @property
    def coef(self):
        return pd.Series(self.parameters, self.encoder.fixed_names)

    @property
    def se(self):
        return pd.Series(self.sigma * np.diag(self.inverse) ** 0.5, self.encoder.fixed_names)

    @property
    def fitted(self):
        return self.label_rows(self.frame.fixed @ self.parameters, "fitted")

    @property
    def residuals(self):
        return self.frame.y - self.fitted

    def predict(self, new, scale="response", random=True):
        linear_map = self.build_linear_map(new)
        return linear_map.inverse_link(linear_map.matrix @ self.parameters + linear_map.offset)

    # Unused here.
    compute_deviance_residuals = compute_deviances = compute_robust_weights = compute_loo_mse = None

    @staticmethod
    def solve(table):
        inverse = np.linalg.inv(table.fixed.T * table.weights @ table.fixed)
        coef = inverse @ table.fixed.T @ (table.weights * table.y)
        squares = table.weights @ (table.y - table.fixed @ coef) ** 2
        return coef, np.sqrt(squares / (table.n - 2)), inverse

    def build_replication(self):
        table, size = self.frame, get_padded_size(self.frame.n)
        fitted, sigma = table.fixed @ self.parameters, self.sigma
        leverage = table.weights * np.sum(table.fixed @ self.inverse * table.fixed, axis=1)
        estimate = {
            "parameters": self.parameters,
            "lam": [0.0],
            "edf": 2.0,
            "sigma": sigma,
            "status": 0,
        }
        rows, root = table.fixed * table.weights[:, None] ** 0.5, np.linalg.cholesky(self.inverse)
        refit = Partial(_refit_line, pad_rows(table.fixed, size), pad_rows(table.weights, size))
        model = Replication(
            table=table,
            refit=refit,
            refit_subset=refit,
            coef_map=np.eye(2),
            coef_names=self.encoder.fixed_names,
            lam_names=["k"],
            component_names=["Residual"],
            estimate=estimate | {"components": np.array([sigma])},
            bias_covariance=None,
            residual_model=lambda: (fitted, leverage),
            linearization=lambda: Linearization(
                table.n, root, lambda indices: (rows[indices], rows[indices] @ self.inverse)
            ),
            simulate=Partial(
                _simulate, pad_rows(fitted, size), pad_rows(sigma / table.weights**0.5, size)
            ),
            groups={
                term.group: random.codes
                for term, random in zip(self.encoder.formula.randoms, table.randoms, strict=True)
            },
            default_scheme="wild",
            uses_cross_validation=False,
            floats_per_replicate=size,
            counts_act_as_weights=True,
        )
        return dataclasses.replace(model, **self._changes)

    def build_linear_map(self, new, deriv=0, random=True):
        table = self.encoder.encode(new, random=False)
        offset = 0.0 if table.missing is None else np.where(table.missing, np.nan, 0)
        return LinearMap(table.fixed, None, offset, self._inverse_link, table.index)


class Line(BaseFit, Saved, kind="test-line"):
    def __init__(self, data=DATA, formula="y ~ x", inverse_link=np.asarray, **changes):
        super().__init__(LineModel(data, formula, inverse_link, changes))
        self.inverse = self._fitted_model.inverse

    def refit(self, data):
        return LineModel.solve(self._fitted_model.encoder.encode_for_refit(data)[1])

    def _dump_state(self):
        return {"data": self._fitted_model.frame.frame}

    @classmethod
    def _load_state(cls, state):
        return cls(**state)


@pytest.fixture(scope="module")
def boot():
    return Line().bootstrap(2000, "pairs")


def get_limits(table):
    return table[["lower", "upper"]].to_numpy().T


@pytest.mark.parametrize(
    "options",
    [
        *({"scheme": s} for s in ("pairs", "residual", "wild", "wild-mammen", "parametric")),
        {"scheme": "bayesian"},
        {"cluster": DATA["g"].iloc[::-1]},
        {"scheme": "wild-cluster", "cluster": DATA["g"].to_numpy()},
        {"strata": DATA["x"] > 1},
        {"block_length": 5},
    ],
    ids=lambda options: options.get("scheme", next(iter(options))),
)
def test_a_refit_of_the_sample_is_the_replicate(options):
    fit = Line()
    boot = fit.bootstrap(600, seed=4, **options)
    for i in (0, 599):
        coef, sigma, _ = fit.refit(boot.sample(i))
        np.testing.assert_allclose([*coef, sigma], [*boot.coef.iloc[i], boot.sigma[i]], rtol=1e-10)
        np.testing.assert_allclose(boot.predict(NEW)[i], coef[0] + coef[1] * NEW["x"])
    assert set(boot.status) == {"converged"} and boot.coef.nunique().min() > 500


@pytest.mark.parametrize("scheme", ["pairs", "wild", "residual", "parametric"])
def test_new_data_seeds_and_counts_compile_nothing(scheme):
    Line().bootstrap(3, scheme)
    programs = get_program.cache_info().misses
    Line(DATA[:50]).bootstrap(700, scheme, seed=5)
    assert get_program.cache_info().misses == programs


@pytest.mark.parametrize("labels", [DATA["g"], DATA["g"].map("#{}".format).astype("category")])
def test_a_repeated_group_gets_a_new_label(labels):
    fit = Line(DATA.assign(g=labels), "y ~ x + (1 | g)")
    boot = fit.bootstrap(3, "cluster")
    assert boot.counts(1).max() > 1
    table = fit._fitted_model.encoder.encode_for_refit(boot.sample(1))[1]
    assert np.bincount(table.randoms[0].codes).tolist() == [5] * 12


@pytest.mark.parametrize("method", ["percentile", "basic", "BCa"])
def test_intervals_match_scipy_on_the_same_replicates(boot, method, monkeypatch):
    monkeypatch.setattr(sizes, "BLOCK_FLOATS", 8000)  # several blocks of rows

    def outputs(coef):
        return np.array([*coef, *(coef[0] + coef[1] * NEW["x"]), coef[0] / coef[1]])

    def statistic(x, y, w):
        return outputs(np.polyfit(x, y, 1, w=np.sqrt(w))[::-1])

    ours = [
        boot.interval(level=0.9, method=method),
        boot.interval(NEW, level=0.9, method=method),
        boot.interval(level=0.9, method=method, statistic=lambda r: r.coef[0] / r.coef[1]),
    ]
    columns = [DATA[name].to_numpy() for name in "xyw"]
    options = {"paired": True, "vectorized": False, "confidence_level": 0.9}
    earlier = stats.bootstrap(columns, statistic, n_resamples=2, method="basic", **options)
    earlier.bootstrap_distribution = np.array([outputs(c) for c in boot.coef.to_numpy()]).T
    theirs = stats.bootstrap(
        columns, statistic, n_resamples=0, bootstrap_result=earlier, method=method, **options
    )
    np.testing.assert_allclose(get_limits(pd.concat(ours)), theirs.confidence_interval, rtol=1e-9)
    np.testing.assert_allclose(pd.concat(ours)["se"], theirs.standard_error, rtol=1e-8)


def test_normal_theory_is_recovered():
    fit = Line()
    boot = fit.bootstrap(40_000, "parametric")
    design = np.column_stack([np.ones(9), NEW["x"]])
    curve, se = design @ fit.coef, fit.sigma * np.sqrt(np.diag(design @ fit.inverse @ design.T))
    critical = {"adjusted": stats.t.ppf(0.975, N - 2), "normal": stats.norm.ppf(0.975)}
    for method, value in (critical | {"studentized": critical["adjusted"]}).items():
        margins = (get_limits(boot.interval(NEW, method=method)) - curve) / se
        np.testing.assert_allclose(margins, np.outer([-value, value], np.ones(9)), atol=0.035)

    band = boot.interval(pd.DataFrame({"x": np.linspace(-30, 30, 3000)}), kind="simultaneous")
    working_hotelling = np.sqrt(2 * stats.f.ppf(0.95, 2, N - 2))
    np.testing.assert_allclose(
        (band["upper"] - band["estimate"]) / band["se"], working_hotelling, 0.02
    )
    chi = fit.sigma * np.sqrt(stats.chi2.ppf([0.025, 0.975], N - 2) / (N - 2))
    np.testing.assert_allclose(get_limits(boot.variance_components()).ravel(), chi, rtol=0.005)


def test_the_default_adds_bias_to_the_sandwich_on_the_link_scale():
    fit = Line(bias_covariance=np.diag([0.04, 0.0]), inverse_link=lambda eta: np.exp(-eta))
    table = fit.bootstrap(40_000).interval(pd.DataFrame({"x": [0.0, np.nan]}))
    fitted, leverage = fit._fitted_model.build_replication().residual_model()
    scores = fit._fitted_model.frame.fixed.T * (DATA["w"] * (DATA["y"] - fitted)).to_numpy()
    se = np.sqrt(np.sum((fit.inverse @ scores)[0] ** 2 / (1 - leverage)) + 0.04)
    rows = fit._fitted_model.frame.fixed * fit._fitted_model.frame.weights[:, None] ** 0.5
    scaled = (rows @ fit.inverse)[:, 0] / np.sqrt(1 - leverage)
    covariance = np.outer(scaled, scaled) * (np.eye(N) - rows @ fit.inverse @ rows.T)
    margin = stats.t.ppf(0.975, np.trace(covariance) ** 2 / np.sum(covariance**2)) * se
    expected = np.exp(-fit.coef.iloc[0]) * np.array([1, se, np.exp(-margin), np.exp(margin)])
    np.testing.assert_allclose(table.iloc[0], expected, rtol=0.005)
    assert table.iloc[1].isna().all()


def test_prediction_intervals_follow_skewed_errors():
    generator = np.random.default_rng(0)
    x = generator.uniform(size=4000)
    data = pd.DataFrame({"x": x, "y": x + generator.exponential(size=4000), "w": 1.0})
    table = Line(data).bootstrap(4000).interval({"x": [0.5]}, kind="prediction", level=0.8)
    np.testing.assert_allclose(
        get_limits(table).ravel(), 0.5 + stats.expon.ppf([0.1, 0.9]), rtol=0.03
    )


def test_statistic_receives_the_curve_and_bca_warns_of_its_fallback(boot):
    def statistic(replicate):
        return {"ends": replicate.curve[::8], "edf": replicate.edf}

    with pytest.warns(UserWarning, match="BCa is undefined for 1 of 3"):
        table = boot.interval(NEW, statistic=statistic, method="bca")
    assert list(table.index) == ["ends[0]", "ends[1]", "edf"]
    np.testing.assert_allclose(table[:2], boot.interval(NEW, method="bca")[::8])
    assert table.loc["edf"].tolist() == [2, 0, 2, 2]


def test_the_jackknife_leaves_out_rows_clusters_or_groups():
    fit = Line()
    for options, count in [({}, N), ({"cluster": DATA["g"]}, 12), ({"max_groups": 6}, 6)]:
        jack = fit.jackknife(**options)
        assert jack.groups.value_counts().tolist() == [N // count] * count
        coefs = np.array([fit.refit(DATA[jack.groups != g])[0] for g in range(count)])
        pseudo = count * fit.coef.to_numpy() - (count - 1) * coefs
        np.testing.assert_allclose(jack.coef, coefs)
        np.testing.assert_allclose(jack.se, stats.sem(pseudo))
        np.testing.assert_allclose(jack.bias, fit.coef - pseudo.mean(axis=0))
        np.testing.assert_allclose(fit.refit(jack.sample(2))[0], coefs[2])


def test_failures_raise_warnings():
    fit = Line(DATA.assign(x=np.arange(N) < 2))
    with pytest.warns(UserWarning, match=r"of 300 refits failed \(\d+ rank-deficient\)"):
        boot = fit.bootstrap(300, "pairs")
    is_rank_deficient = np.array([not boot.counts(i).iloc[:2].any() for i in range(300)])
    assert ((boot.status == "rank-deficient") == is_rank_deficient).all() and np.isnan(
        boot.sigma[is_rank_deficient]
    ).all()
    with pytest.warns(UserWarning, match=f"{is_rank_deficient.sum()} of 300 refits failed"):
        table, summary = boot.interval(), boot.summary()
    assert table.attrs["failed"] == is_rank_deficient.sum() and "refits failed" in str(summary)


def test_results_save_and_pickle(boot, tmp_path):
    for result in (boot, boot.fit.bootstrap(9, cluster=DATA["g"]), boot.fit.jackknife()):
        result.save(tmp_path / "result")
        for copy in (load(tmp_path / "result"), pickle.loads(pickle.dumps(result))):
            pd.testing.assert_frame_equal(copy.sample(3), result.sample(3))
            assert str(copy.summary()) == str(result.summary())


def test_intervals_allocate_no_array_of_replicates_by_rows(boot, monkeypatch):
    monkeypatch.setattr(sizes, "BLOCK_FLOATS", 2**16)
    new = pd.DataFrame({"x": np.linspace(0, 1, 2000)})
    tracemalloc.start()
    boot.interval(new, method="percentile")
    boot.interval(new, kind="simultaneous")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(boot) * len(new) / 5


def test_oversized_request_is_rejected_immediately():
    fit, start = Line(), time.process_time()
    with pytest.raises(ValueError, match="1,000,000,000,000 replicates .* GB, and the limit is"):
        fit.bootstrap(10**12)
    assert time.process_time() - start < 1


def test_repeated_rows_warn_under_gcv():
    with pytest.warns(UserWarning, match="misleads GCV"):
        Line(uses_cross_validation=True).bootstrap(2, "pairs")


CROSSED = {"groups": {"a": np.arange(N) % 5, "b": np.arange(N) % 6}}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"scheme": "wilde"}, "choose from 'pairs'"),
        ({}, {"replicates": 0}, "replicates must be an integer"),
        ({}, {"scheme": "block"}, "needs block_length="),
        ({}, {"scheme": "wild", "cluster": "x"}, "does not use cluster="),
        ({}, {"cluster": "g"}, r"cluster=data\['g'\]"),
        ({}, {"strata": [1, 2]}, "each of the 60 rows"),
        ({}, {"cluster": DATA["g"][1:]}, "no label for row 100"),
        ({"residual_model": None}, {"scheme": "wild"}, "this family cannot have"),
        (CROSSED, {"scheme": "pairs"}, "share the random effects of 'a', 'b'"),
        (CROSSED, {"scheme": "cluster"}, "groups of one factor"),
        (CROSSED, {"scheme": "wild-cluster"}, "split groups of 'b'"),
    ],
)
def test_invalid_schemes_are_rejected(changes, options, message):
    with pytest.raises(ValueError, match=message):
        Line(**changes).bootstrap(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "level must be between"),
        ({"kind": "prediction"}, "need new rows"),
        ({"kind": "simultaneous", "method": "bca"}, 'needs method="adjusted"'),
        ({"statistic": lambda r: r.edf, "method": "studentized"}, "standard errors"),
        ({"statistic": lambda r: jnp.log(-r.sigma)}, "NaN or infinite"),
    ],
)
def test_invalid_intervals_are_rejected(boot, options, message):
    with pytest.raises(ValueError, match=message):
        boot.interval(**options)
