"""What any release stored opens whole, and what this one stores names no module of the package."""

import copy
import functools
import importlib.machinery
import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from scipy import stats

import jaxinfo as ji
from jaxinfo import _serialization
from tests.helpers import assert_close
from tests.stored import cases, user_code
from tests.stored.public_fields import flatten_public_fields, get_leaves_by_name

DIRECTORY = Path(__file__).parent / "stored"
VERSIONS = range(1, _serialization.FORMAT_VERSION + 1)
FIXTURES = {v: pickle.loads((DIRECTORY / f"format{v}.pickle").read_bytes()) for v in VERSIONS}


def list_records(*sections):
    return [
        pytest.param(version, name, record, id=f"format{version}-{name}")
        for version, fixture in FIXTURES.items()
        for section in sections
        for name, record in fixture[section].items()
    ]


def load_object(version, section, name):
    return pickle.loads(FIXTURES[version][section][name]["pickle"])


def assert_fields_equal(value, expected):
    actual = flatten_public_fields(value)
    for path, expected_value in expected.items():
        if re.search(r"/(aic|bic|marginals/.*scale)$", path):  # computed, not stored
            assert_close(actual[path], expected_value)
        else:
            np.testing.assert_array_equal(actual[path], expected_value, path, strict=True)


def list_strings(data):
    return [argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)]


@pytest.mark.parametrize(
    ("version", "name", "record"), list_records("distributions", "fits", "objects")
)
def test_public_fields_survive_loading_and_storing_again(version, name, record):
    value = pickle.loads(record["pickle"])
    data = pickle.dumps(value)
    copies = pickle.loads(data), pickle.loads(cloudpickle.dumps(value))
    for restored in (value, *copies, copy.copy(value), copy.deepcopy(value)):
        assert type(restored).__name__ == record["type"]
        assert_fields_equal(restored, record["fields"])


@pytest.mark.parametrize(
    ("version", "name", "record"), list_records("distributions", "fits", "objects", "opaque")
)
def test_new_pickle_has_a_version_and_names_no_module(version, name, record):
    value = pickle.loads(record["pickle"])
    if name == "treedef and leaves":  # JAX pickles a bare treedef, by its classes' modules
        value = jax.tree.unflatten(*value)
    strings = list_strings(pickle.dumps(value))
    assert "restore_object" in strings
    assert not [x for x in strings if x.startswith(("jaxinfo.", "jaxlib.", "_child", "_static"))]


@pytest.mark.parametrize(("version", "name", "record"), list_records("distributions"))
def test_distribution_has_the_stored_density(version, name, record):
    d = pickle.loads(record["pickle"])
    assert_close(d.log_prob(record["point"]), record["log_prob"])


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_checkpoints_by_leaf_name_restore(version):
    for name, (d, _) in cases.build_distributions(version).items():
        record = FIXTURES[version]["distributions"][name]
        assert get_leaves_by_name(d).keys() == record["leaves"].keys()
        # A new distribution and a loaded one are interchangeable under `jit` and `tree.map`.
        assert jax.tree.structure(pickle.loads(record["pickle"])) == jax.tree.structure(d), name
        if record["flax"]:
            restored = serialization.from_bytes(jax.tree.map(np.zeros_like, d), record["flax"])
            np.testing.assert_equal(get_leaves_by_name(restored), record["leaves"])


def test_fixtures_cover_every_family():
    families = {
        name
        for module in (ji, ji.bayes)
        for name in module.__all__
        if isinstance(cls := getattr(module, name), type) and issubclass(cls, ji.Distribution)
    }
    fixture = FIXTURES[_serialization.FORMAT_VERSION]
    stored = {record["type"] for record in (fixture["distributions"] | fixture["objects"]).values()}
    assert families - stored == {"Distribution", "ExponentialFamily"}


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name", "record"), list_records("fits"))
def test_summary_has_the_stored_standard_errors(version, name, record):
    _, data, options = cases.list_fits(version)[name]
    result, options = pickle.loads(record["pickle"]), cases.select_summary_options(options)
    table = result.summary(data, **options)
    assert "Converged." in repr(table)
    assert table.parameters
    errors = {re.sub(r"[\[\]']", "", k).lstrip("."): x for k, x in record["errors"].items()}
    assert set(table.parameters) == set(errors) - {"scale_tril"}
    for parameter_name, parameter in table.parameters.items():
        np.testing.assert_allclose(parameter.error, errors[parameter_name], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("version", VERSIONS)
def test_batch_of_results_keeps_each_prior_value(version):
    batch = load_object(version, "objects", "batch of fits")
    assert_close(batch.problem.prior_value, stats.norm.logpdf(batch.distribution.loc))
    batch = load_object(version, "objects", "batch of model fits")
    assert_close(batch.problem.prior_value, -3 * np.square(batch.params["slope"]))
    assert batch.names == load_object(version, "fits", "model").names


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_result_has_its_log_likelihood(version):
    result = load_object(version, "fits", "fixed")
    reference = stats.norm(result.distribution.loc, result.distribution.scale)
    assert_close(result.log_likelihood, reference.logpdf(cases.X).sum())


def test_format1_result_opens_if_its_prior_raises(monkeypatch):
    monkeypatch.setattr(user_code.ScalePrior, "__call__", lambda self, d: 1 / 0)
    record = FIXTURES[1]["fits"]["unhashable prior"]
    assert_fields_equal(pickle.loads(record["pickle"]), record["fields"])


@pytest.mark.parametrize("version", VERSIONS)
def test_classifier_predicts_and_checks_columns(version):
    classifier = load_object(version, "objects", "Classifier")
    groups = [cases.TABLE[label == cases.LABELS] for label in "ab"]
    scores = [stats.norm(x.mean(), x.std(ddof=0)).logpdf(cases.TABLE).sum(1) for x in groups]
    assert classifier.predict(cases.TABLE).tolist() == ["ab"[i] for i in np.argmax(scores, 0)]
    with pytest.raises(ValueError, match="height"):
        classifier.predict(cases.TABLE[["mass", "height"]])


@pytest.mark.parametrize("version", VERSIONS)
def test_stream_resumes(version):
    state = load_object(version, "objects", "stream state")
    target = jax.tree.map(np.zeros_like, state)
    for restored in (state, serialization.from_bytes(target, FIXTURES[version]["flax state"])):
        assert_close(ji.fit_stream(ji.Poisson, [[6]], state=restored).distribution.rate, 3)
    # This one had already discarded rows, so its weighted rows stand for the first three batches.
    state = load_object(version, "objects", "StreamResult").state
    assert state.halvings > 0
    total = state.weights @ state.rows + cases.STREAM[3].sum()
    result = ji.fit_stream(ji.Normal, cases.STREAM[3:], state=state)
    assert result.state.batches == 4
    assert_close(result.distribution.loc, total / (state.weights.sum() + 16))


@pytest.mark.parametrize("version", VERSIONS)
def test_regression_update_predicts(version):
    update = load_object(version, "opaque", "regression")
    for restored in (update, pickle.loads(pickle.dumps(update))):
        # The posterior of the slope is N(12/6, 1/6).
        prediction = jax.jit(lambda update: update.predictive(jnp.array([[3.0]])))(restored)
        assert_close(prediction.loc, [6])
        assert_close(prediction.scale, [np.sqrt(9 / 6 + 1)])


@pytest.mark.parametrize("version", VERSIONS)
def test_treedef_and_leaves_unflatten(version):
    mixture = jax.tree.unflatten(*load_object(version, "opaque", "treedef and leaves"))
    assert_close(mixture.log_prob(0.0), stats.norm.logpdf(1))


@pytest.mark.parametrize(("name", "version"), [("Normal", 99), ("Cauchy", 3)])
def test_pickle_from_a_newer_release_raises(name, version):
    class FutureObject:
        def __reduce__(self):
            return ji.restore_object, (name, version, {})

    with pytest.raises(pickle.UnpicklingError, match=f"'{name}' in format {version}.*Upgrade"):
        pickle.loads(pickle.dumps(FutureObject()))


def test_local_subclass_keeps_its_attributes_under_cloudpickle():
    class Shifted(ji.Normal):
        @functools.cached_property
        def references(self):
            return []

    d = Shifted(1.0, 2.0)
    d.references.append(d)
    for restored in (pickle.loads(cloudpickle.dumps(d)), copy.deepcopy(d)):
        assert type(restored) is Shifted
        assert restored.references[0] is restored
        assert_close(restored.log_prob(0.0), stats.norm(1, 2).logpdf(0))


def test_subclass_keeps_its_own_pickling_protocol():
    class ByLocation(ji.Normal):
        def __getstate__(self):
            return {"loc": float(self.loc)}

        def __setstate__(self, state):
            self.__init__(state["loc"], 1.0)

    restored = copy.deepcopy(ByLocation(3.0, 2.0))
    assert (restored.loc, restored.scale) == (3, 1)


@pytest.mark.slow
def test_result_with_a_closure_survives_cloudpickle():
    strength = jnp.array(2.0)
    result = ji.fit(ji.Normal, cases.X, log_prior=lambda d: -strength * d.scale)
    restored = pickle.loads(cloudpickle.dumps(result))
    assert_fields_equal(restored, flatten_public_fields(result))
    assert restored.problem.log_prior.restore()(ji.Normal(0.0, 3.0)) == -6


def test_aliases_shadow_no_module():
    aliases = [name for name, module in sys.modules.items() if name.startswith("jaxinfo.")]
    for name in (name for name in aliases if sys.modules[name].__spec__ is None):
        directory = Path(ji.__file__).parent.parent.joinpath(*name.split(".")[:-1])
        spec = importlib.machinery.PathFinder.find_spec(name, [str(directory)])
        assert spec is None or spec.origin is None, name


@pytest.mark.slow
def test_old_pickles_open_after_every_private_module_moves(tmp_path):
    """In a copy of the package with other module paths, and with no `import jaxinfo` first."""
    package = Path(ji.__file__).parent
    private = r"(_core|_kernels|_solver|distributions|fitting|measures)\b"
    for source in package.rglob("*.py"):
        path = re.sub(f"^{private}", r"\1_moved", source.relative_to(package).as_posix())
        (target := tmp_path / "jaxinfo" / path).parent.mkdir(parents=True, exist_ok=True)
        code = re.sub(rf"jaxinfo\.{private}", r"jaxinfo.\1_moved", source.read_text("utf-8"))
        target.write_text(code, "utf-8")
    code = f"""
import pathlib, pickle, sys
sys.path.append({str(DIRECTORY.parent.parent)!r})
for path in sorted(pathlib.Path({str(DIRECTORY)!r}).glob("*.pickle")):
    fixture = pickle.loads(path.read_bytes())
    for section in "fits", "distributions", "objects", "opaque":
        for record in fixture[section].values():
            pickle.loads(record["pickle"])
print(type(pickle.loads(fixture["fits"]["fixed"]["pickle"])).__module__)
"""
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "_moved" in process.stdout
