import jax
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats
from sklearn import metrics

import jaxinfo as ji
from tests.helpers import assert_all_finite, assert_close, assert_close_in_norm, exact, f32

TEXTBOOK = np.array([[4, 2, 1, 1], [2, 4, 1, 1], [2, 2, 2, 2], [8, 0, 0, 0]]) / 32


def test_joint_measures_match_textbook_values():
    result = [
        ji.entropy(TEXTBOOK.sum(0), base=2),
        ji.entropy(TEXTBOOK.sum(1), base=2),
        ji.conditional_entropy(TEXTBOOK, given="rows", base=2),
        ji.conditional_entropy(TEXTBOOK, given="columns", base=2),
        ji.joint_entropy(TEXTBOOK, base=2),
        ji.mutual_information(TEXTBOOK, base=2),
    ]
    assert_close(result, [7 / 4, 2, 11 / 8, 13 / 8, 27 / 8, 3 / 8])


def test_entropy_and_kl_of_vowel_frequencies():
    p, q = [0.3, 0.3, 0.1, 0.2, 0.1], [0.2, 0.3, 0.2, 0.2, 0.1]
    result = [ji.entropy(p, base=2), ji.kl_divergence(p, q, base=2), ji.kl_divergence(q, p, base=2)]
    assert_close(result, [2.17095, 0.07549, 0.08301], rtol=0, atol=6e-6)


def test_pointwise_measures_of_rare_cooccurrence():
    counts = [[13, 94_834 - 13], [74 - 13, 20_033_079 - 94_834 - 74 + 13]]
    joint = ji.normalize(counts, axis=(0, 1))
    assert_close(ji.pointwise_mutual_information(joint, base=2)[0, 0], 5.21375)
    assert_close(ji.symmetric_conditional_probability(joint)[0, 0], 2.40819e-5)


@pytest.mark.parametrize("dependence", [1e-5, 1e-3, 1])
@pytest.mark.parametrize("skew", [1, 10])
def test_information_near_independence(dependence, skew):
    rng = np.random.default_rng(0)
    logits = skew * (rng.normal(size=(5, 1)) + rng.normal(size=7))
    table = f32(special.softmax(logits + dependence * rng.normal(size=(5, 7))))
    cells = np.array(exact(table))
    cells /= cells.sum()
    log_ratios = np.vectorize(mp.log)(cells / np.outer(cells.sum(1), cells.sum(0)))
    value, gradient = jax.value_and_grad(ji.mutual_information)(table)
    assert_close(value, (cells * log_ratios).sum(), 1e-4)
    assert_close_in_norm(gradient * table, cells * (log_ratios - (cells * log_ratios).sum()), 1e-4)
    assert_close_in_norm(ji.pointwise_mutual_information(table), log_ratios, 1e-4)


def test_empty_rows_and_cells():
    table = np.pad(TEXTBOOK, (0, 1))
    for measure in [ji.mutual_information, ji.normalized_mutual_information, ji.joint_entropy]:
        assert_all_finite(jax.value_and_grad(measure)(table))
    assert_close(ji.mutual_information(np.stack([table, table.T]), base=2), [3 / 8] * 2)
    assert ji.normalized_mutual_information([[1.0]]) == 0


def test_normalized_information_matches_scikit_learn():
    x, y = np.random.default_rng(0).integers(0, 4, (2, 60))
    joint = ji.normalize(pd.crosstab(x, y // 2 + x // 3), axis=None)
    expected = metrics.normalized_mutual_info_score(x, y // 2 + x // 3)
    assert_close(ji.normalized_mutual_information(joint), expected)


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], [1 / 3] * 3),
        ([[0.5, 0.5, 0], [0, 0.9, 0.1], [0, 0.3, 0.7]], [0, 0.75, 0.25]),
        ([[1, 1e-12, 0], [3e-12, 0.5, 0.5], [0, 0.5, 0.5]], [0.6, 0.2, 0.2]),
        ([[1, 1e-9, 0], [0.5, 0.5, 1e-9], [0, 0.5, 0.5]], [1, 2e-9, 4e-18]),
    ],
    ids=["periodic", "transient", "slow", "skewed"],
)
def test_stationary_distribution_and_entropy_rate(chain, expected):
    assert_close(ji.stationary_distribution(chain), expected)
    if chain[0][0] < 1:
        assert_close(ji.entropy_rate(chain), expected @ stats.entropy(chain, axis=1))


def test_gradients_of_a_chain_and_a_graph():
    def compute_first_probability(a, b):
        return ji.stationary_distribution([[1 - a, a], [b, 1 - b]])[0]

    assert_close(jax.grad(compute_first_probability, (0, 1))(0.1, 0.3), [-0.3 / 0.16, 0.1 / 0.16])
    assert_close(jax.grad(lambda a: ji.topological_entropy([[0, a], [1, 0]]))(4.0), 1 / 8)


def test_topological_entropy():
    graph = np.random.default_rng(0).random((30, 30)) < 0.1
    assert_close(
        ji.topological_entropy(graph), np.log(np.abs(np.linalg.eigvals(1.0 * graph)).max())
    )
    ladder = np.eye(30) + np.eye(30, k=1)
    assert_close(ji.topological_entropy([ladder, np.eye(30, k=1)]), [0, -np.inf], atol=1e-7)


def test_von_neumann_entropy():
    graph = np.triu(np.random.default_rng(0).random((20, 20)) < 0.1, 1)
    graph = 1.0 * (graph | graph.T)
    spectrum = np.linalg.eigvalsh(sparse.csgraph.laplacian(graph)).clip(0)
    value, gradient = jax.value_and_grad(ji.von_neumann_entropy)(graph)
    assert_close(value, stats.entropy(spectrum))
    assert_all_finite(gradient)
    assert ji.von_neumann_entropy(np.zeros((3, 3))) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ji.mutual_information(32 * TEXTBOOK), "sums to 32.*normalize"),
        (lambda: ji.mutual_information([0.5, 0.5]), "last 2 axes"),
        (lambda: ji.conditional_entropy(TEXTBOOK, given="x"), "rows"),
        (lambda: ji.normalize([[1, 1], [0, 0]]), "index 1 it is 0"),
        (lambda: ji.normalize([1, -1]), "at least 0"),
        (lambda: ji.stationary_distribution(np.eye(2)), "closed classes"),
        (lambda: ji.stationary_distribution([[0.9, 0.3], [0.1, 0.7]]), "sum to 1"),
        (lambda: ji.topological_entropy(np.ones((2, 3))), "square"),
        (lambda: ji.von_neumann_entropy([[0, 1], [0, 0]]), "symmetric"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_traced_invalid_batch_element_is_nan():
    for measure, valid, invalid in [
        (ji.mutual_information, TEXTBOOK, 2 * TEXTBOOK),
        (ji.entropy_rate, np.full((2, 2), 0.5), np.eye(2)),
        (ji.von_neumann_entropy, 1 - np.eye(2), np.tri(2)),
    ]:
        assert np.isnan(jax.jit(measure)(np.stack([valid, invalid]))).tolist() == [False, True]


@pytest.mark.slow
def test_stationary_distribution_under_shard_map():
    mesh, spec = jax.make_mesh((1,), ("chains",)), jax.P("chains")
    sharded_stationary = jax.shard_map(
        ji.stationary_distribution, mesh=mesh, in_specs=spec, out_specs=spec
    )
    chains = jax.device_put(f32([[[0.9, 0.1], [0.3, 0.7]]]), jax.NamedSharding(mesh, spec))
    assert_close(jax.jit(sharded_stationary)(chains), [[0.75, 0.25]])
