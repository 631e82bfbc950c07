import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from jaxinfo import estimate
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
Y = RNG.integers(3, size=600)
TABLE = np.float32(
    np.c_[
        Y + RNG.normal(size=600),
        RNG.poisson(0.2 + Y),
        RNG.normal(size=600),
        (Y == 1) ^ (RNG.random(600) < 0.1),
        np.ones(600),
        (Y == 2) * (RNG.random(600) < 0.5) * RNG.normal(size=600),
    ]
)


@pytest.mark.slow
def test_scores_and_matrix_match_pairwise_estimates():
    table = pd.DataFrame(TABLE).assign(y=np.array(["a", "b", "c"])[Y])
    expected = [[estimate.mutual_information(table[a], table[b]) for b in table] for a in table]
    assert_close(estimate.mutual_information_matrix(table), expected, rtol=1e-4, atol=1e-6)
    for converted in (TABLE, sparse.csr_array(TABLE), sparse.coo_matrix(TABLE)):
        scores = estimate.mutual_information_scores(converted, table.y)
        assert_close(scores, expected[-1][:-1], rtol=1e-4, atol=1e-6)


def test_scores_work_as_scikit_learn_score_func():
    selector = SelectKBest(estimate.mutual_information_scores, k=4).fit(TABLE, Y)
    assert selector.get_support(indices=True).tolist() == [0, 1, 3, 5]


@pytest.mark.parametrize("criterion", ["jmi", "mrmr"])
@pytest.mark.slow
def test_duplicate_columns_are_ranked_last(criterion):
    table = np.c_[TABLE, -2 * TABLE, TABLE[:, 0] + 1e-3 * TABLE[:, 2]]
    selected = np.asarray(estimate.select_features(table, Y, 4, criterion=criterion))
    assert sorted(selected % 6) == [0, 1, 3, 5]


@pytest.mark.parametrize("criterion", ["jmi", "mrmr"])
@pytest.mark.slow
def test_selected_features_outperform_top_univariate_scores(criterion):
    pixels, digits = datasets.load_digits(return_X_y=True)

    def compute_accuracy(columns):
        return cross_val_score(KNeighborsClassifier(), pixels[:, columns], digits).mean()

    best = np.argsort(-estimate.mutual_information_scores(pixels, digits))[:10]
    assert compute_accuracy(
        estimate.select_features(pixels, digits, 10, criterion=criterion)
    ) > compute_accuracy(best)


def test_large_sparse_table_is_not_densified():
    document_count, word_count, rng = 200_000, 20_000, np.random.default_rng(0)  # 32 GB if dense
    topic = rng.integers(2, size=document_count)
    rows = rng.integers(document_count, size=500_000)
    columns = np.where(
        rng.random(len(rows)) < 0.01, 7 + topic[rows], rng.integers(word_count, size=len(rows))
    )
    counts = sparse.coo_array((np.ones(len(rows)), (rows, columns)))
    assert set(np.argsort(estimate.mutual_information_scores(counts, topic))[-2:].tolist()) == {
        7,
        8,
    }
    assert set(estimate.select_features(counts, topic, 2).tolist()) == {7, 8}
