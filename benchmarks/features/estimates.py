"""Estimates from samples. A size is a number of rows.

A peer's estimator has its own variance and bias, so most tolerances are loose.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import spatial, stats
from sklearn.feature_selection import mutual_info_regression
from sklearn.metrics import mutual_info_score

from benchmarks.cases.estimate import (
    compute_sample_entropy_antropy,
    compute_scores_sklearn,
    make_mixed_table,
)
from benchmarks.feature import EAGER_ONLY, NO_GRAD_MODES, Feature, Peer, make_jax_peer
from jaxinfo import estimate

SIZES = 900, 60_000


def make_pair(rng, row_count):
    x = rng.normal(size=row_count)
    return x, np.sin(x) + 0.4 * rng.normal(size=row_count)


def make_vectors(rng, row_count):
    x = rng.normal(size=(row_count, 3))
    return x, x + rng.normal(size=(row_count, 3))


def make_triple(rng, row_count):
    x, y = make_pair(rng, row_count)
    z = rng.normal(size=row_count)
    return x + z, y - z, z


def make_text_pair(rng, row_count):
    first = rng.integers(9, size=row_count)
    second = np.where(rng.random(row_count) < 0.6, first, rng.integers(9, size=row_count))
    return tuple(pd.Series(np.array(list("abcdefghi"))[x]) for x in (first, second))


def make_table(_, row_count):
    columns, label = make_mixed_table(row_count)
    return pd.DataFrame(columns), label


def make_series(rng, length):
    return (np.sin(np.arange(length) / 9) + rng.normal(size=length) / 2,)


def make_scores(rng, size):
    return (rng.standard_normal((size, size), np.float32) + 3 * np.eye(size, dtype=np.float32),)


def estimate_mi_sklearn(x, y):
    return mutual_info_regression(x[:, None], y, random_state=0)[0]


def estimate_mi_infomeasure(x, y, given=None):
    import infomeasure

    options = {} if given is None else {"cond": given}
    return infomeasure.mutual_information(x, y, approach="ksg", k=4, **options)


def estimate_kl_scipy(x, y):
    """Return Wang, Kulkarni and Verdú's estimate, from the fourth nearest neighbors."""
    x_distances = spatial.KDTree(x[:, None]).query(x[:, None], [5])[0]
    y_distances = spatial.KDTree(y[:, None]).query(x[:, None], [4])[0]
    return np.log(y_distances / x_distances).mean() + np.log(len(y) / (len(x) - 1))


def run_permutation_test_scipy(x, y):
    result = stats.permutation_test(
        (x,),
        lambda x: estimate_mi_sklearn(x, y),
        permutation_type="pairings",
        n_resamples=99,
        alternative="greater",
        rng=0,
    )
    return result.pvalue


def estimate_transfer_infomeasure(source, target):
    import infomeasure

    return infomeasure.transfer_entropy(source, target, approach="ksg", k=4)


def make_delayed_pair(rng, row_count):
    source, target = make_pair(rng, row_count)
    return source, np.roll(target, 1)


def compute_approximate_entropy_antropy(x):
    import antropy

    return antropy.app_entropy(x)


def average_off_diagonal(values):
    return (values.sum() - values.trace()) / (len(values) * (len(values) - 1))


def compute_permutation_entropy_numpy(x):
    patterns = np.lib.stride_tricks.sliding_window_view(x, 3).argsort(1) @ [1, 3, 9]
    return stats.entropy(np.bincount(patterns))


def compute_infonce_optax(scores):
    losses = optax.losses.softmax_cross_entropy_with_integer_labels(scores, np.arange(len(scores)))
    return np.log(len(scores)) - losses.mean()


FEATURES = {
    "mutual_information": Feature(
        make_pair,
        SIZES,
        estimate.mutual_information,
        Peer("scikit-learn", estimate_mi_sklearn),
        NO_GRAD_MODES,
        tolerance=0.2,
    ),
    "mutual_information of text": Feature(
        make_text_pair,
        (900, 400_000),
        estimate.mutual_information,
        Peer("scikit-learn", mutual_info_score),
        EAGER_ONLY,
        tolerance=0.1,
    ),
    "mutual_information of 3 + 3 columns": Feature(
        make_vectors,
        (900, 12_000),
        estimate.mutual_information,
        Peer("infomeasure", estimate_mi_infomeasure),
        NO_GRAD_MODES,
        tolerance=0.25,
    ),
    "conditional_mutual_information": Feature(
        make_triple,
        (900, 9000),
        estimate.conditional_mutual_information,
        Peer("infomeasure", estimate_mi_infomeasure),
        NO_GRAD_MODES,
        tolerance=0.25,
    ),
    "mutual_information_scores": Feature(
        make_table,
        (900, 20_000),
        estimate.mutual_information_scores,
        Peer("scikit-learn", compute_scores_sklearn),
        NO_GRAD_MODES,
        tolerance=0.4,
    ),
    "select_features, 5 of 15": Feature(
        make_table,
        (900, 20_000),
        lambda x, y: estimate.select_features(x, y, 5),
        Peer("scikit-learn's scores alone", compute_scores_sklearn),
        NO_GRAD_MODES,
        tolerance=None,
        postprocess=lambda _: (),
    ),
    "mutual_information_interval": Feature(
        make_pair,
        (900, 20_000),
        lambda x, y: estimate.mutual_information_interval(x, y, key=jax.random.key(0)).low,
        None,
        NO_GRAD_MODES,
    ),
    "permutation_test": Feature(
        make_pair,
        (900, 5000),
        lambda x, y: (
            estimate.permutation_test(x, y, key=jax.random.key(0), permutations=99).p_value
        ),
        Peer("SciPy and scikit-learn", run_permutation_test_scipy),
        NO_GRAD_MODES,
    ),
    "discrete_entropy": Feature(
        make_text_pair,
        (900, 400_000),
        lambda x, _: estimate.discrete_entropy(x),
        Peer("pandas and SciPy", lambda x, _: stats.entropy(x.value_counts())),
        EAGER_ONLY,
    ),
    "differential_entropy": Feature(
        make_pair,
        SIZES,
        lambda x, _: estimate.differential_entropy(x),
        Peer("SciPy", lambda x, _: stats.differential_entropy(x)),
        NO_GRAD_MODES,
        tolerance=0.1,
    ),
    "kl_divergence": Feature(
        lambda rng, row_count: (rng.normal(size=row_count), rng.normal(1, 2, row_count)),
        SIZES,
        estimate.kl_divergence,
        Peer("SciPy's k-d tree", estimate_kl_scipy),
        NO_GRAD_MODES,
        tolerance=0.3,
    ),
    "sample_entropy": Feature(
        make_series,
        (900, 20_000),
        estimate.sample_entropy,
        Peer("antropy", compute_sample_entropy_antropy),
        NO_GRAD_MODES,
    ),
    "approximate_entropy": Feature(
        make_series,
        (900, 20_000),
        estimate.approximate_entropy,
        Peer("antropy", compute_approximate_entropy_antropy),
        NO_GRAD_MODES,
    ),
    "multiscale_entropy": Feature(
        make_series, (900, 20_000), estimate.multiscale_entropy, None, NO_GRAD_MODES
    ),
    "fuzzy_entropy": Feature(make_series, (900, 9000), estimate.fuzzy_entropy, None),
    "transfer_entropy": Feature(
        make_delayed_pair,
        (900, 9000),
        estimate.transfer_entropy,
        Peer("infomeasure", estimate_transfer_infomeasure),
        NO_GRAD_MODES,
        tolerance=0.25,
    ),
    "total_correlation": Feature(
        lambda rng, row_count: (np.stack(make_triple(rng, row_count), 1),),
        (900, 9000),
        estimate.total_correlation,
        None,
        NO_GRAD_MODES,
    ),
    "permutation_entropy": Feature(
        make_series,
        (900, 400_000),
        estimate.permutation_entropy,
        Peer("NumPy", compute_permutation_entropy_numpy),
        NO_GRAD_MODES,
    ),
    "soft_mutual_information": Feature(
        make_pair, (900, 200_000), estimate.soft_mutual_information, None
    ),
    "donsker_varadhan": Feature(
        make_scores,
        (48, 1500),
        estimate.donsker_varadhan,
        make_jax_peer(
            "the formula", lambda s: s.diagonal().mean() - jnp.log(average_off_diagonal(jnp.exp(s)))
        ),
    ),
    "nwj": Feature(
        make_scores,
        (48, 1500),
        estimate.nwj,
        make_jax_peer(
            "the formula", lambda s: s.diagonal().mean() - average_off_diagonal(jnp.exp(s - 1))
        ),
    ),
    "infonce": Feature(
        make_scores, (48, 1500), estimate.infonce, make_jax_peer("optax", compute_infonce_optax)
    ),
}
