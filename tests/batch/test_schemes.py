"""The random numbers, the schemes and the pure bootstrap, against their closed-form moments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxsmooth import batch
from jaxsmooth.batch import random
from jaxsmooth.runtime.padding import pad_rows

pytestmark = pytest.mark.usefixtures("x64")

N, DRAWS = 30, 20_000
_rng = np.random.default_rng(0)
Y, FITTED = _rng.normal(size=(2, N))
LEVERAGE, WEIGHTS = _rng.uniform(0.05, 0.5, N), _rng.uniform(0.2, 5, N)
LABELS = _rng.permutation(np.repeat(list("abcde"), [2, 4, 6, 8, 10]))
CORRECTED = (Y - FITTED) / np.sqrt(1 - LEVERAGE)
SCHEMES = {
    "pairs": batch.pairs(Y),
    "bayesian": batch.bayesian(Y),
    "cluster": batch.cluster(Y, LABELS),
    "stratified": batch.stratified(Y, LABELS),
    "block": batch.block(Y, 4),
    "residual": batch.residual(Y, FITTED, LEVERAGE, WEIGHTS),
    "wild": batch.wild(Y, FITTED, LEVERAGE),
    "mammen": batch.wild(Y, FITTED, LEVERAGE, "mammen"),
    "wild-cluster": batch.wild(Y, FITTED, LEVERAGE, cluster=LABELS),
}


@jax.jit
def _run_bootstrap(scheme):
    return batch.bootstrap(jax.random.key(1), lambda y, counts: (y, counts), scheme, DRAWS)


def draw_padded_samples(name):
    """Draw samples from a scheme whose rows are padded, as a fit's are."""
    scheme = SCHEMES[name]
    y, counts = map(
        np.asarray, _run_bootstrap(scheme._make(pad_rows(a, 32) if a.ndim else a for a in scheme))
    )
    assert not counts[:, N:].any()
    return y[:, :N], counts[:, :N]


def test_bits_match_splitmix64():
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # from state 0
    assert jax.jit(random.generate_bits)(jax.random.key(0), np.arange(3)).tolist() == expected


def test_indices_are_exact_for_large_bounds():
    key, positions, bound = random.make_key_data(2**40 + 5), np.arange(500), 2**31 - 9
    words = jax.jit(random.generate_bits)(jax.random.key(2**40 + 5), positions).tolist()
    assert jax.jit(random.generate_integers)(key, positions, bound).tolist() == [
        w * bound >> 64 for w in words
    ]


def test_adjacent_seeds_replicates_and_rows_are_independent():
    def generate_stream(key, i):
        return random.generate_uniform(batch.replicate_key(key, i), np.arange(50))

    keys = np.stack([random.make_key_data(seed) for seed in range(50)])
    grid = jax.vmap(jax.vmap(generate_stream, (None, 0)), (0, None))
    values = np.asarray(jax.jit(grid)(keys, np.arange(50)))
    assert len(np.unique(values)) == values.size
    for axis in range(3):
        transposed = np.moveaxis(values, axis, 0)
        cells = (transposed[::2] * 16).astype(int) * 16 + (transposed[1::2] * 16).astype(int)
        assert stats.chisquare(np.bincount(cells.ravel())).pvalue > 0.001


@pytest.mark.parametrize("name", ["pairs", "bayesian", "residual"])
def test_padding_changes_no_draw(name):
    np.testing.assert_allclose(
        draw_padded_samples(name), _run_bootstrap(SCHEMES[name]), rtol=1e-13, atol=1e-13
    )


@pytest.mark.parametrize(("name", "scale"), [("pairs", 1), ("bayesian", N / (N + 1))])
def test_counts_have_multinomial_or_dirichlet_moments(name, scale):
    y, counts = draw_padded_samples(name)
    assert (y == Y).all()
    np.testing.assert_allclose(counts.sum(axis=1), N)
    np.testing.assert_allclose(counts.mean(axis=0), 1, atol=0.03)
    np.testing.assert_allclose(np.cov(counts.T), scale * (np.eye(N) - 1 / N), atol=0.07)


def test_cluster_rows_share_counts():
    _, counts = draw_padded_samples("cluster")
    _, first_rows, codes = np.unique(LABELS, return_index=True, return_inverse=True)
    cluster_counts = counts[:, first_rows]
    assert (counts == cluster_counts[:, codes]).all() and (cluster_counts.sum(axis=1) == 5).all()
    np.testing.assert_allclose(np.cov(cluster_counts.T), np.eye(5) - 1 / 5, atol=0.04)


def test_stratified_preserves_stratum_sizes():
    _, counts = draw_padded_samples("stratified")
    for label, size in zip(*np.unique(LABELS, return_counts=True), strict=True):
        stratum_counts = counts[:, np.equal(LABELS, label)]
        assert (stratum_counts.sum(axis=1) == size).all()
        np.testing.assert_allclose(np.cov(stratum_counts.T), np.eye(size) - 1 / size, atol=0.05)


def test_block_starts_are_uniform():
    _, counts = draw_padded_samples("block")
    starts = np.ones(N - 3) / (N - 3)
    # Seven blocks of four rows, and one truncated to two.
    expected = np.convolve(starts, [8, 8, 7, 7])
    assert (counts.sum(axis=1) == N).all()
    np.testing.assert_allclose(counts.mean(axis=0), expected, atol=0.03)


def test_residuals_are_corrected_centered_and_weighted():
    y, _ = draw_padded_samples("residual")
    residuals = CORRECTED * np.sqrt(WEIGHTS)
    resampled = (y - FITTED) * np.sqrt(WEIGHTS)
    values, counts = np.unique(resampled.round(9), return_counts=True)
    np.testing.assert_allclose(values, np.sort(residuals - residuals.mean()), atol=1e-8)
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("name", "skewness"), [("wild", 0), ("mammen", 1), ("wild-cluster", 0)])
def test_wild_multipliers_have_expected_moments(name, skewness):
    multipliers = (draw_padded_samples(name)[0] - FITTED) / CORRECTED
    expected_covariance = LABELS[:, None] == LABELS if name == "wild-cluster" else np.eye(N)
    np.testing.assert_allclose(multipliers.mean(axis=0), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(multipliers.T), expected_covariance, atol=0.04)
    assert np.mean(multipliers**3) == pytest.approx(skewness, abs=0.02)


@pytest.mark.parametrize("scheme", [batch.pairs, lambda y: batch.wild(y, jnp.full(N, y.mean()))])
def test_bootstrap_supports_jit_vmap_and_grad(scheme):
    def compute_standard_error(y):
        means = batch.bootstrap(
            jax.random.key(0), lambda y, counts: counts @ y / N, scheme(y), DRAWS, chunk_size=5000
        )
        return means.std()

    data = np.stack([Y, FITTED])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_standard_error)))(data)
    expected = data.std(axis=1) / np.sqrt(N)
    centered = data - data.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(values, expected, rtol=0.02)
    np.testing.assert_allclose(gradients, centered / expected[:, None] / N**2, atol=1e-3)


@pytest.mark.parametrize(
    ("build_scheme", "message"),
    [
        (lambda: batch.block(Y, N), "block_length must be an integer from 1 to 29"),
        (lambda: batch.cluster(Y, np.zeros(N)), "at least two"),
        (lambda: batch.stratified(Y, np.arange(N)), "every stratum has one row"),
        (lambda: batch.wild(Y, FITTED[1:]), r"fitted must have shape \(30,\)"),
        (lambda: batch.wild(Y, FITTED, multiplier="normal"), "choose from 'rademacher'"),
    ],
)
def test_invalid_scheme_arguments_raise(build_scheme, message):
    with pytest.raises(ValueError, match=message):
        build_scheme()
