from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxinfo as ji
from tests.helpers import assert_close

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=list("abc"))
GAUSSIAN = ji.DiagonalNormal([0, 1, 2], [1, 2, 3])


@pytest.fixture
def ax():
    return Figure().subplots()


def test_density_selects_marginal_by_name(ax):
    assert ji.plot.density(GAUSSIAN, TABLE, columns=["b"], ax=ax) is ax
    x, y = ax.lines[0].get_data()
    assert_close(y, stats.norm.pdf(x, 1, 2))
    assert ax.get_xlabel() == "b"


def test_contours_enclose_stated_probabilities(ax):
    ji.plot.density(GAUSSIAN, TABLE, columns=["a", "c"], ax=ax)
    assert_close(np.exp(ax.collections[-1].levels) * 6 * np.pi, [0.01, 0.1, 0.5], atol=0.02)
    with pytest.raises(ValueError, match="`columns`"):
        ji.plot.density(GAUSSIAN, TABLE, ax=ax)


def test_discrete_density_and_history(ax):
    counts = [1, 2, 2, 7]
    result = ji.fit(ji.Poisson, counts)
    x, y = ji.plot.density(result, counts, ax=ax).lines[0].get_data()
    assert_close(y, stats.poisson.pmf(x, 3))
    assert_close(
        ji.plot.history(result, ax=ax).lines[1].get_ydata(),
        [-stats.poisson.logpmf(counts, 3).mean()],
    )


def test_density_takes_a_categorical_column(ax):
    column = pd.Series(["b", "a", "b", "c"], dtype="category")
    ji.plot.density(ji.Categorical(probs=[0.2, 0.5, 0.3]), column, ax=ax)
    assert_close(ax.patches[0].get_data().values, [0.25, 0.5, 0.25])


def test_matrix_labels_columns_and_masks_diagonal(ax):
    ji.plot.mutual_information_matrix(TABLE.corr().abs(), ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list("abc")
    np.testing.assert_array_equal(ax.images[0].get_array().mask, np.eye(3))


def test_density_resolves_narrow_peaks_and_point_masses():
    mixture = ji.Mixture([0.5, 0.5], ji.Normal([0, 100], [0.01, 5]))
    heights = ji.plot.density(mixture).lines[-1].get_ydata()
    np.testing.assert_allclose(heights.max(), 50 / np.sqrt(2 * np.pi), 1e-3)
    masses = ji.plot.density(ji.Empirical([0.5, 1.5, 1.5, 2.7])).lines[-1].get_xydata()
    np.testing.assert_allclose(masses, [[0.5, 0.25], [1.5, 0.5], [2.7, 0.25]], 1e-6)


SAMPLES = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)


@pytest.mark.parametrize(
    "data",
    [
        SAMPLES.round(),
        np.float32(SAMPLES.round(1)),
        (SAMPLES * 7 + 0.3).round() / 7 - 0.3 / 7,
        ((SAMPLES / 0.254).round() * 0.254).round(2),
        np.r_[(SAMPLES * 2).round() / 2, SAMPLES[100::200]],
    ],
    ids=["whole", "tenths", "sevenths", "converted", "a few off the grid"],
)
def test_bins_follow_the_grid_of_the_data(ax, data):
    bars, edges, _ = ji.plot.density(ji.Normal(0, 1), data, ax=ax).patches[0].get_data()
    assert_close(bars, np.diff(stats.norm.cdf(edges)) / np.diff(edges), 0, 0.01)


def test_log_axis_preserves_areas_with_weights_and_label(ax):
    weights = stats.norm.pdf(SAMPLES, 0, 0.5) / stats.norm.pdf(SAMPLES)
    ji.plot.density(
        ji.LogNormal(0, 0.5), np.exp(SAMPLES), weights=weights, log=True, label="fit", ax=ax
    )
    (x, y), (bars, edges, _) = ax.lines[0].get_data(), ax.patches[0].get_data()
    peer = stats.norm(0, 0.5 / np.log(10))
    assert_close(y, peer.pdf(np.log10(x)), 1e-4)
    assert_close(bars, np.diff(peer.cdf(np.log10(edges))) / np.diff(np.log10(edges)), 0, 0.02)
    assert ax.get_xscale() == "log" and ax.get_legend().texts[0].get_text() == "fit"


@pytest.mark.slow
def test_density_accepts_any_fit_result():
    x, y, key = TABLE.a, TABLE.a + TABLE.b, jax.random.key(0)
    normal_pdf = stats.norm(y.mean(), y.std(ddof=0)).pdf

    def log_density(p):
        return -((p["a"] - 3) ** 2) / 2

    def predictive(t):
        return stats.norm.pdf(t[:, None], x.to_numpy() * (x @ y) / (x @ x)).mean(1)

    def shared(p, _):
        return ji.Normal(p[0], jnp.exp(p[1]))

    for fitted, data, columns, expected in [
        (ji.compare([ji.Normal], y), y, None, normal_pdf),
        (ji.fit_model(shared, [0, 0], None, y), y, None, normal_pdf),
        (ji.fit_model(lambda a, x: ji.Normal(a * x, 1), 0.0, x, y), (x, y), None, predictive),
        (
            ji.minimize_kl(log_density, {"a": ji.Normal(0, 1)}, key=key),
            None,
            ["a"],
            stats.norm(3).pdf,
        ),
        (ji.bayes.laplace(log_density, {"a": 0.0}), None, ["a"], stats.norm(3).pdf),
    ]:
        ax = ji.plot.density(fitted, data, columns=columns, ax=Figure().subplots())
        assert_close(ax.lines[0].get_ydata(), expected(ax.lines[0].get_xdata()), 1e-3)


def test_qq_plots_quantiles_against_sorted_data(ax):
    weights = np.arange(300) % 3
    x, y = ji.plot.qq(ji.Normal(1, 2), TABLE.a, weights=weights, ax=ax).lines[0].get_data()
    assert_close(x, stats.norm.ppf((np.arange(300) + 0.5) / 300, 1, 2), 1e-5, 1e-5)
    assert_close(y, np.sort(TABLE.a.repeat(weights)))
    many = ji.plot.qq(ji.Normal(1, 2), SAMPLES, ax=Figure().subplots()).lines[0].get_ydata()
    assert len(many) <= 2000 and set(np.sort(SAMPLES)[[0, 1, -2, -1]]) <= set(many)


@pytest.mark.parametrize(("plots", "named"), [(1, 56), (2, 14)])
@pytest.mark.slow
def test_long_labels_are_neither_clipped_nor_overlapping(plots, named):
    figure = Figure()
    ax = np.ravel(figure.subplots(1, plots))[0]
    ji.plot.mutual_information_matrix(
        np.ones((56, 56)), [f"a long column's name {i}" for i in range(56)], ax=ax
    )
    figure.draw_without_rendering()
    for labels in ax.get_xticklabels(), ax.get_yticklabels():
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) >= named and not any(a.overlaps(b) for a, b in pairwise(boxes))
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
