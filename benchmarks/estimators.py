"""The errors of the estimators on `tasks.py`, `tables.py` and `conditional.py`."""

from contextlib import suppress
from functools import partial
from itertools import product

import jax
import numpy as np
from scipy import special
from scipy.spatial import KDTree

import jaxinfo as ji
from benchmarks import conditional, tables
from benchmarks.tasks import FAMILIES
from jaxinfo.estimate._data.callback import InvalidDataError

ROW_COUNT = 5000
FIRST_SEED = 1000  # the estimators were tuned on seeds below this


def compute_reference_ksg(x, y, neighbor_count):
    """Return Kraskov's first estimate, on standardized columns."""
    x, y = (v / v.std(0) for v in (x, y))
    joint = np.c_[x, y]
    radii = KDTree(joint).query(joint, [neighbor_count + 1], p=np.inf, workers=-1)[0][:, 0]
    inner_radii = np.nextafter(radii, 0)
    counts = [
        KDTree(v).query_ball_point(v, inner_radii, p=np.inf, return_length=True, workers=-1)
        for v in (x, y)
    ]
    return special.digamma([neighbor_count, len(x)]).sum() - special.digamma(counts).sum(0).mean()


ESTIMATORS = {
    **{
        f'`"{method}"`': partial(ji.estimate.mutual_information, method=method)
        for method in ("auto", "knn", "gaussian", "mixture")
    },
    "plain KSG, k = 3": partial(compute_reference_ksg, neighbor_count=3),
}


def print_report() -> None:
    rng, errors, independent = np.random.default_rng(FIRST_SEED), {}, []
    for family, tasks in FAMILIES.items():
        samples = [task(rng, ROW_COUNT) for task in tasks]
        errors[family] = [[abs(f(x, y) - mi) for f in ESTIMATORS.values()] for x, y, mi in samples]
        independent += [ji.estimate.mutual_information(x, y[::-1]) for x, y, _ in samples]
    errors["all"] = np.concatenate(list(errors.values()))
    print(f"### Mean absolute error of MI at {ROW_COUNT:,} rows, in nats\n")
    print("| Family | Tasks |", " | ".join(ESTIMATORS), "|\n|---|--:|" + "--:|" * len(ESTIMATORS))
    for family, family_errors in errors.items():
        print(
            f"| {family} | {len(family_errors)} |",
            *(f"{error:.3f} |" for error in np.mean(family_errors, 0)),
        )
    print(f"\nWith the pairing broken, the default gave at most {max(independent):.4f}.\n")


def _iter_estimates(tasks, corruption, sizes):
    """Yield each task's estimate, true value and y, with fewer seeds for the slow sizes."""
    for task, row_count in product(tasks.values(), sizes):
        seed_count = 1 if corruption == "useless columns" or row_count > 5000 else 5
        for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
            x, y, expected = tables.sample_corrupted(task, corruption, row_count, seed)
            if y.dtype != bool or y.any():
                yield float(ji.estimate.mutual_information(x, y)), expected, y


def _print_corruptions():
    print("### The default estimate of MI, on flawed tables\n")
    print("| Flaw | Independent, over the limit | Median error: 200 rows | 1,000 to 5,000 | more |")
    print("|---|--:|--:|--:|--:|")
    for corruption in tables.CORRUPTIONS:
        small, middle, large = tables.ROW_COUNTS[:1], tables.ROW_COUNTS[1:3], tables.ROW_COUNTS[3:]
        large = large[:1] if corruption == "useless columns" else large
        result = _iter_estimates(tables.INDEPENDENT, corruption, middle + large)
        exceeds_limit = [value > tables.get_independence_tolerance(y) for value, _, y in result]
        errors = [
            np.median(
                [
                    abs(value / expected - 1)
                    for value, expected, _ in _iter_estimates(tables.DEPENDENT, corruption, s)
                ]
            )
            for s in (small, middle, large)
        ]
        print(
            f"| {corruption} | {sum(exceeds_limit)} of {len(exceeds_limit)} |",
            *(f"{e:.0%} |" for e in errors),
            flush=True,
        )


def _make_normal_task(column_count):
    return lambda rng, row_count: (
        rng.normal(size=(row_count, column_count)),
        column_count * np.log(2 * np.pi * np.e) / 2,
    )


def _print_hard_cases():
    estimate = ji.estimate
    cases = [
        (
            "MI, 2 of 16 columns together",
            estimate.mutual_information,
            tables.make_interaction_task(16),
            3000,
        ),
        *(
            (
                f"conditional MI, 6 columns, {trend}",
                estimate.conditional_mutual_information,
                task,
                1000,
            )
            for trend in tables.TRENDS
            for task in (
                tables.make_confounded_task(trend, 0.8),
                tables.make_confounded_task(trend, 0),
            )
        ),
        *(
            (f"KL, {name}", estimate.kl_divergence, t, 2500)
            for name, t in tables.DIVERGENCES.items()
        ),
        *(
            (f"entropy, {d} columns", estimate.differential_entropy, _make_normal_task(d), 2000)
            for d in (20, 200)
        ),
    ]
    print("\n| Case | Rows | Truth | Lowest of 5 | Highest |\n|---|--:|--:|--:|--:|")
    for name, function, task, row_count in cases:
        samples = [task(np.random.default_rng(FIRST_SEED + i), row_count) for i in range(5)]
        result = [function(*sample[:-1]) for sample in samples]
        values = (f"{value:.3f} |" for value in (samples[0][-1], min(result), max(result)))
        print(f"| {name} | {row_count:,} |", *values)


def _print_intervals():
    print("\n| Task, 1,000 rows | 95% intervals that cover, of 50 | Mean width |\n|---|--:|--:|")
    for name, task in {"independent": tables.INDEPENDENT["amounts"], **tables.DEPENDENT}.items():
        bounds = []
        for seed in range(FIRST_SEED, FIRST_SEED + 50):
            x, y, expected = tables.sample_corrupted(task, "clean", 1000, seed)
            bounds.append(
                ji.estimate.mutual_information_interval(x, y, key=jax.random.key(seed))[1:3]
            )
        low, high = np.array(bounds).T
        covered_count = ((low <= expected) & (expected <= high)).sum()
        print(f"| {name} | {covered_count} | {(high - low).mean():.3f} |")


def print_table_report() -> None:
    _print_corruptions()
    _print_hard_cases()
    _print_intervals()
    print()


def print_conditioning_report(row_count=2000, seed_count=2, correlation=0.8) -> None:
    """Print, for each confounder, the worst results over its strengths and the seeds."""
    seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
    expected = conditional.compute_true_information(correlation)
    results = {}
    for (name, (estimator, task)), seed in product(conditional.TASKS.items(), seeds):
        samples = (task(np.random.default_rng(seed), row_count, rho) for rho in (0, correlation))
        results.setdefault(name.split(" × ")[0], []).append([estimator(*s) for s in samples])
    print(f"### Conditional MI at {row_count:,} rows, in nats\n")
    print(f"| Confounder | Independent, at most | Dependent, truth {expected:.3f} |\n|---|--:|--:|")
    for name, estimates in results.items():
        independent, dependent = np.array(estimates).T
        print(
            f"| {name} | {independent.max():.3f} | {dependent.min():.3f} to {dependent.max():.3f} |"
        )


def print_test_level_report(row_count=500, seed_count=10) -> None:
    """Print how often `permutation_test` rejects conditional independence at the 10% level."""
    print("\n| Confounder | False rejections at 10% | Refused |\n|---|--:|--:|")
    for name in conditional.CONFOUNDERS:
        rejections, strengths = [], conditional.STRENGTHS * seed_count
        for index, strength in enumerate(strengths):
            rng = np.random.default_rng(FIRST_SEED + index)
            x, y, z = conditional.sample_confounded(name, strength, rng, row_count, 0)
            key = jax.random.key(index)
            with suppress(InvalidDataError):
                test = ji.estimate.permutation_test(x, y, given=z, key=key, permutations=9)
                rejections.append(test.p_value < 0.11)
        error_count = len(strengths) - len(rejections)
        print(f"| {name} | {sum(rejections)} of {len(rejections)} | {error_count} |", flush=True)
