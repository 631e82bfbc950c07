import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import datasets, naive_bayes

import jaxinfo as ji
from jaxinfo import decision
from tests.helpers import assert_close


def make_binary_probs(p):
    return np.stack([p, 1 - np.array(p)], -1)


def test_decisions_match_textbook_thresholds():
    losses = np.array([[0, 1000, 100], [1, 0, 200]])
    assert_close(
        decision.expected_loss(make_binary_probs([0.3]), losses), make_binary_probs([0.3]) @ losses
    )
    assert decision.bayes_decision(
        make_binary_probs([0.999 / 1001, 1.001 / 1001, 0.9]), losses
    ).tolist() == [
        1,
        0,
        0,
    ]
    p = make_binary_probs([0.00049, 0.00051, 0.49, 0.51])
    assert decision.bayes_decision(p, losses[:, :2], refusal_cost=0.5).tolist() == [1, 2, 2, 0]
    assert decision.bayes_decision(
        make_binary_probs([0.75, 0.7, 0.1]), threshold=0.75
    ).tolist() == [0, 2, 1]


@pytest.mark.parametrize("class_count", [3, 70])
def test_expected_loss_normalizes_rounded_rows_and_masks_invalid_ones(class_count):
    rng = np.random.default_rng(0)
    probs, losses = rng.dirichlet(np.ones(class_count)), rng.normal(size=(class_count, 2))
    negative = probs + np.r_[-1, 1, np.zeros(class_count - 2)]
    actual = jax.jit(decision.expected_loss)(
        np.stack([1.005 * probs, 1.01 * probs, negative]), losses
    )
    assert_close(actual[0], probs @ losses)
    assert np.isnan(actual[1:]).all()


def test_infinite_loss_is_ignored_only_at_zero_probability():
    posterior = ji.Categorical(logits=[[0, -500], [0, -np.inf], [-np.inf, -np.inf]])
    losses = [[0, 1], [np.inf, 1]]
    assert decision.bayes_decision(posterior, losses).tolist() == [1, 0, -1]
    assert jax.jit(decision.bayes_decision)(np.array([[0.2, 0.8], [3, 1]])).tolist() == [1, -1]


def test_sources_combine_by_bayes_rule_in_log_space():
    prior, likelihoods = np.log([0.2, 0.5, 0.3]), np.array([[0, -300, -1], [-300, 0, -302.0]])
    sources = [ji.Categorical(logits=prior + x) for x in likelihoods]
    result = decision.combine(sources, np.exp(prior))
    assert_close(
        result.probs, special.softmax(prior + likelihoods.sum(0)), 1e-4
    )  # ulp(300) is 3e-5
    reweighted = decision.change_prior(sources[0], old=np.exp(prior), new=[0.6, 0.4, 0])
    assert_close(reweighted.logits, [0, np.log(0.4 / 0.6) - 300, -np.inf])
    with pytest.raises(ValueError, match="rule out"):
        decision.combine([[1, 0], [0, 1]], [0.5, 0.5])


def test_a_classifier_from_named_classes():
    iris = datasets.load_iris(as_frame=True)
    names = pd.Series(iris.target_names[iris.target])
    model = decision.fit_classifier(ji.MultivariateNormal, iris.data, names)
    densities = (
        stats.multivariate_normal(x.mean(), x.cov(ddof=0)) for _, x in iris.data.groupby(names)
    )
    points = np.r_[iris.data[::10], [[9.0, 1, 9, 0]]]
    joint = np.stack([law.logpdf(points) for law in densities], -1) - np.log(3)
    assert_close(model.novelty(points), -special.logsumexp(joint, -1), 1e-5, 1e-4)
    assert_close(
        jax.jit(type(model).posterior)(model, points).probs, special.softmax(joint, -1), 0, 1e-4
    )
    assert (model.predict(iris.data) == names).mean() == 0.98


def test_a_classifier_checks_the_names_of_its_columns_and_classes():
    data, labels = pd.DataFrame({"a": [1, 2, 8, 9, 7], "b": [3, 1, 2, 4, 1]}), list("xxyyy")
    class_fractions = pd.Series(labels).value_counts(normalize=True)
    with pytest.raises(ValueError, match="Reindex"):
        decision.fit_classifier(ji.DiagonalNormal, data, labels, prior=class_fractions)
    model = decision.fit_classifier(
        ji.DiagonalNormal, data, labels, prior=class_fractions.sort_index()
    )
    assert_close(model.prior.probs, [0.4, 0.6])
    with pytest.raises(ValueError, match="same columns"):
        model.predict(data[["b", "a"]])
    by_one_column = decision.Classifier(class_fractions, ji.Normal([8, 1], 1))
    assert by_one_column.predict(data[["a"]]).tolist() == labels


@pytest.mark.slow
def test_many_classes_are_fitted_as_groups(monkeypatch):
    monkeypatch.setattr(decision.classifier, "_MAX_UNGROUPED_ROW_READS", 0)
    data, labels = [1, 3, 8, 11, 5, 5], list("bbaacc")
    model = decision.fit_classifier(ji.Normal, data, labels, weights=[1, 1, 2, 1, 1, 1])
    assert_close(model.prior.probs, np.array([3, 2, 2]) / 7)
    # The constant class also gets all the rows, at a total weight of 1.
    assert_close(model.densities.loc, [9, 2, (10 + 41 / 7) / 3])
    assert_close(model.densities.scale[:2], [2**0.5, 1])


@pytest.mark.parametrize("categories", ["cab", "czab"])
def test_classifier_encodes_new_values_with_the_fitted_categories(categories):
    column = pd.Series(list("aabccb"), dtype=pd.CategoricalDtype(list(categories)))
    model = decision.fit_classifier(ji.Categorical, column, list("xxxyyy"))
    model = pickle.loads(pickle.dumps(model))
    assert model.categories == tuple(categories)
    subset = pd.Categorical(["b", "c"], categories=["b", "c"])
    codes = [categories.index("b"), categories.index("c")]
    for x in (column[2:4], subset, pd.DataFrame({"kind": subset}), ["b", "c"], codes):
        assert_close(model.posterior(x).probs, [[0.5, 0.5], [0, 1]])
    with pytest.raises(ValueError, match=r"fitted categories .* got 'd'"):
        model.predict(["a", "d"])


def test_classifier_marginalizes_missing_values_if_its_fit_did():
    data = np.array([[0, 1], [2, 5], [np.nan, 3], [4, 0], [8, 2]])
    model = decision.fit_classifier(ji.DiagonalNormal, data, list("xxxyy"), missing="marginalize")
    joint = [0.6, 0.4] * stats.norm.pdf(3, [3, 1], [np.std([1, 5, 3]), 1])
    assert_close(model.posterior(data[2]).probs, joint / joint.sum(), 1e-3)


def test_classifier_rejects_intervals():
    with pytest.raises(TypeError, match="`data` must be exact values"):
        decision.fit_classifier(ji.Normal, ji.Interval([0, 1], [1, 2]), list("xy"))


def test_zero_weight_class_raises():
    with pytest.raises(ValueError, match="all 0 in the class 'b'"):
        decision.fit_classifier(ji.Normal, [1, 2, 8, 9], list("aabb"), weights=[1, 1, 0, 0])


def test_invalid_tables_raise():
    with pytest.raises(ValueError, match="a row for each"):
        decision.expected_loss([0.5, 0.5], np.ones((3, 2)))
    with pytest.raises(ValueError, match="logits"):
        decision.bayes_decision([2.0, -1.0])


def test_a_probability_at_the_threshold_is_accepted():
    for p in np.arange(501, 1001) / 1000:
        assert decision.bayes_decision(
            make_binary_probs([1 - p, 1.0001 - p]), threshold=p
        ).tolist() == [1, 2]


@pytest.mark.parametrize("family", [ji.DiagonalNormal, ji.MultivariateNormal])
@pytest.mark.slow
def test_constant_columns_do_not_affect_predictions(family):
    x, y = datasets.load_digits(return_X_y=True)
    peer = naive_bayes.GaussianNB().fit(x[::2], y[::2]).score(x[1::2], y[1::2])
    assert (
        decision.fit_classifier(family, x[::2], y[::2]).predict(x[1::2]) == y[1::2]
    ).mean() > peer
    x, y = datasets.load_iris(return_X_y=True)
    model = decision.fit_classifier(family, np.c_[x, 0 * y], y)
    assert (model.predict(np.c_[x, 0 * y + 1]) == y).mean() > 0.95


def test_classifier_returns_dates_and_rejects_mixed_labels():
    x, dates = [1, 2, 8, 9], np.array(["2020-01-01"] * 2 + ["2021-01-01"] * 2, "M8[ns]")
    predictions = decision.fit_classifier(ji.Normal, x, dates).predict([0, 7])
    assert predictions.dtype == dates.dtype and (predictions == dates[[0, 2]]).all()
    with pytest.raises(TypeError, match="`labels` must be of one sortable type"):
        decision.fit_classifier(ji.Normal, x, pd.Series(["a", "a", 7, 7]))


def test_classifier_rejects_a_row_with_reordered_columns():
    densities = ji.DiagonalNormal([[0, 0], [1, 2]], 1)
    model = decision.Classifier([0.5, 0.5], densities).with_static(column_names=("a", "b"))
    with pytest.raises(ValueError, match="same columns"):
        model.posterior(pd.Series({"b": 2.0, "a": 1.0}))
