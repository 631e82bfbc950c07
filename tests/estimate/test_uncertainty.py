import jax
import numpy as np
import pytest
from scipy import stats

from benchmarks import tables, tasks
from jaxinfo import estimate

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "task", [tasks.make_dense_task(1, 0.3), tables.make_label_task(0.3, scale=3)]
)
@pytest.mark.slow
def test_intervals_have_coverage_and_bounded_width(task):
    samples = [task(np.random.default_rng(seed), 600) for seed in range(20)]
    result = [estimate.mutual_information_interval(x, y, key=KEY) for x, y, _ in samples]
    value, low, high = np.array([interval[:3] for interval in result]).T
    assert ((low <= samples[0][2]) & (samples[0][2] <= high)).mean() >= 0.9
    assert (high - low).mean() < 10 * value.std()


def test_interval_contains_the_estimate_and_names_its_method():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 1000))
    cases = {"gaussian": (x, x + noise), "discrete": (x > 0, x > noise), "knn": (x, np.sin(9 * x))}
    for method, pair in cases.items():
        result = estimate.mutual_information_interval(*pair, key=KEY)
        assert result.method == method
        assert result.low < result.value == estimate.mutual_information(*pair) < result.high
    narrow = estimate.mutual_information_interval(*pair, key=KEY, level=0.5, base=2)
    assert result.low < narrow.low * np.log(2) < narrow.high * np.log(2) < result.high
    with pytest.raises(ValueError, match="`level`"):
        estimate.mutual_information_interval(*pair, key=KEY, level=95)


def test_duplicates_do_not_narrow_an_interval():
    x, y, _ = tasks.make_dense_task(1, 0.75)(np.random.default_rng(0), 500)
    original, duplicated = (
        estimate.mutual_information_interval(x.repeat(n, 0), y.repeat(n, 0), key=KEY)
        for n in (1, 9)
    )
    assert duplicated.high - duplicated.low > 0.6 * (original.high - original.low)


@pytest.mark.parametrize("coarsen", [np.asarray, np.sign])
@pytest.mark.slow
def test_a_conditional_permutation_test_keeps_its_level_and_has_power(coarsen):
    def compute_p_value(correlation, seed):
        x, y, z, _ = tables.make_confounded_task("linear", correlation)(
            np.random.default_rng(seed), 250
        )
        return estimate.permutation_test(x, coarsen(y), given=z, key=KEY, permutations=9).p_value

    assert sum(compute_p_value(0, seed) < 0.11 for seed in range(20)) <= stats.binom.ppf(
        0.99, 20, 0.1
    )
    assert compute_p_value(0.95, 0) < 0.11


def test_permutations_are_stratified_by_given_labels():
    rng = np.random.default_rng(0)
    group, x = rng.integers(3, size=(2, 300))
    test = estimate.permutation_test(group + x, group, given=group, key=KEY, permutations=9)
    assert test.p_value == 1
    assert not np.any(test.shuffled)
