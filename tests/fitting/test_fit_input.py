"""The inputs that `fit` accepts, and its errors for invalid ones."""

import io
import pickle

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxinfo as ji
from jaxinfo._solver import loop
from tests.helpers import assert_close, f32

TABLE = np.array([[1, 7], [2, 3], [4, 4], [9, 1], [3, 3]])


def corrupt_table(value):
    table = TABLE.astype(float)
    table[3, 1] = value
    return table


@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        TABLE.tolist(),
        TABLE.astype(np.uint8),
        TABLE.astype(np.float16),
        pd.DataFrame(TABLE),
        pa.table({"a": TABLE[:, 0], "b": TABLE[:, 1]}),
        pd.DataFrame(TABLE).astype("Int64"),
        pd.DataFrame({"a": TABLE[:, 0], "b": TABLE[:, 1] * 1.0}),
    ],
)
def test_fit_accepts_array_and_table_types(data):
    d = ji.fit(ji.DiagonalNormal, data).distribution
    assert d.loc.dtype == np.float32
    assert_close([d.loc, d.scale], [TABLE.mean(0), TABLE.std(0)])


@pytest.mark.parametrize("module", ["pandas", "polars"])
def test_fitted_distribution_records_column_names(module):
    table = pytest.importorskip(module).DataFrame({"a": TABLE[:, 0], "b": TABLE[:, 1]})
    d, unnamed = (ji.fit(ji.DiagonalNormal, x).distribution for x in (table, TABLE))
    assert_close(d.log_prob(table), unnamed.log_prob(table))
    assert jax.tree.structure(d) == jax.tree.structure(unnamed)
    assert ji.kl_divergence(d, unnamed) == 0
    assert (d.marginal([1]).fitted_columns, unnamed.marginal([1]).fitted_columns) == (("b",), None)
    for copy in (d, pickle.loads(pickle.dumps(d)), jax.tree.map(np.maximum, d, unnamed)):
        with pytest.raises(ValueError, match="same columns"):
            copy.log_prob(table[["b", "a"]])
    with pytest.raises(ValueError, match="same columns"):
        ji.kl_divergence(d, d.marginal([1, 0]))


def test_scalar_family_accepts_single_column():
    assert_close(ji.fit(ji.Normal, pd.DataFrame(TABLE)[[0]]).distribution.loc, 3.8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (corrupt_table(np.nan), "row 3, column 1 it is nan"),
        (corrupt_table(-np.inf), "row 3, column 1 it is -inf"),
        (pd.DataFrame(corrupt_table(np.nan), columns=["a", "b"]), "row 3, column 'b'"),
        (
            pd.DataFrame(corrupt_table(np.nan), columns=["a", "b"]).astype("Int64"),
            "row 3, column 'b'",
        ),
        (np.ma.masked_equal(TABLE, 9), "row 3, column 0"),
        (pd.DataFrame({"a": [1, 2], "name": ["x", "y"]}), "'name'.*not numeric"),
        (np.zeros((0, 2)), "empty"),
        ([1, 2, 3], r"shape \(rows, columns\)"),
        (np.zeros((2, 3, 4)), "vmap"),
        ([[1, 2], [3]], "rectangular"),
        (TABLE + 1_700_000_000, "column 0.*jax_enable_x64"),
        (TABLE * 1e60, "jax_enable_x64"),
    ],
)
def test_invalid_data_error_gives_location(data, message):
    with pytest.raises(ValueError, match=message):
        ji.fit(ji.DiagonalNormal, data)


def test_polars_tables_are_read_and_invalid_columns_are_named():
    pl = pytest.importorskip("polars")
    d = ji.fit(ji.DiagonalNormal, pl.DataFrame(TABLE)).distribution
    assert d.loc.dtype == np.float32
    assert_close([d.loc, d.scale], [TABLE.mean(0), TABLE.std(0)])
    for column, message in [
        ({"name": ["x", "y"]}, "'name'.*not numeric"),
        ({"day": np.array([1, 2], "M8[D]")}, "'day'.*not numeric"),
        ({"b": [True, None]}, "row 1, column 'b'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ji.fit(ji.DiagonalNormal, pl.DataFrame({"a": [1, 2]} | column))


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (ji.Normal, {}, ValueError, r"shape \(rows,\)"),
        (ji.Mixture, {}, TypeError, "Mixture.of"),
        (ji.Empirical, {}, TypeError, "nothing to fit"),
        ("normal", {}, TypeError, "family"),
        (ji.DiagonalNormal(np.zeros(5), 1), {}, ValueError, "first axis"),
        (ji.DiagonalNormal(np.zeros((3, 2)), 1), {}, ValueError, "one distribution"),
        (ji.DiagonalNormal, {"weights": [1, 1]}, ValueError, "one per row"),
        (ji.DiagonalNormal, {"weights": [1, -1, 1, 1, 1]}, ValueError, "index 1"),
        (ji.DiagonalNormal, {"weights": [0] * 5}, ValueError, "all 0"),
        (ji.DiagonalNormal, {"optimizer": "adam"}, TypeError, "optax"),
        (ji.DiagonalNormal, {"restarts": 0}, ValueError, "restarts"),
        (ji.DiagonalNormal, {"max_steps": 1.5}, ValueError, "max_steps"),
        (ji.DiagonalNormal, {"key": 0}, TypeError, "PRNG key"),
        (ji.DiagonalNormal, {"fixed": {"sigma": 1}}, ValueError, "loc.*scale"),
        (ji.DiagonalNormal, {"fixed": {"scale": -1}}, ValueError, "positive"),
        (ji.DiagonalNormal, {"fixed": ["scale"]}, ValueError, "needs values"),
        (ji.DiagonalNormal, {"fixed": {"weights": [1]}}, ValueError, "weights"),
    ],
)
def test_invalid_options_raise(model, options, error, message):
    with pytest.raises(error, match=message):
        ji.fit(model, TABLE, **options)


@pytest.mark.slow
def test_vmap_isolates_invalid_data_sets():
    model = ji.Mixture.of(ji.Normal, 2)
    valid = f32(np.random.default_rng(0).normal(size=200) + 6 * (np.arange(200) % 2))
    batch = np.stack([valid, np.where(valid > 8, np.nan, valid), np.arange(200) % 2, 3 * valid])
    results = jax.jit(jax.vmap(lambda x: ji.fit(model, x)))(f32(batch))
    Status = ji.Status
    expected = [Status.CONVERGED, Status.INVALID_INPUT, Status.COLLAPSED, Status.CONVERGED]
    assert results.status.tolist() == expected
    unbatched_loss = ji.fit(model, valid).loss
    assert_close(results.loss[::3], [unbatched_loss, unbatched_loss + np.log(3)])
    assert np.isnan(results.loss[1]) and np.isnan(results.distribution.components.loc[1]).all()
    assert "2 of 4: Converged" in repr(results)


def test_fit_of_constants_inside_jit():
    shifted = jax.jit(lambda shift: shift + ji.fit(ji.DiagonalNormal, TABLE).distribution.loc)
    assert_close(shifted(1.0), TABLE.mean(0) + 1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setitem(loop.PROGRESS_BAR_OPTIONS, "delay", 0)
    ji.fit(ji.MultivariateNormal, TABLE)
    assert ("steps" in stderr.getvalue()) == is_terminal
