"""What holds for every public name."""

import inspect
import re
import subprocess
import sys

import pytest

import jaxinfo as ji
from jaxinfo import align, bayes, bijectors, coding, decision, estimate, explain, plot
from tests.test_examples import ROOT

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (ji, align, bayes, bijectors, coding, decision, estimate, explain, plot)
    for name, value in vars(module).items()
    if name in module.__all__ and callable(value)
}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if not inspect.isclass(value)}


def test_import_starts_no_back_end_and_defers_slow_dependencies():
    code = """
import sys, jax, jaxinfo as ji
jax.config.update("jax_num_cpu_devices", 3)  # raises if a back end is running
ji.kl_divergence(ji.Normal(0.0, 1.0), ji.Normal(1.0, 2.0))
print(*sys.modules)
with jax.checking_leaks():  # the first use of a dependency may be under a trace
    print(jax.jit(lambda x: ji.fit(ji.Logistic, x).distribution.loc)(jax.numpy.arange(5.0)))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    *modules, location = process.stdout.split()
    assert not {"narwhals", "optax", "scipy", "tqdm"} & set(modules)
    assert not {"flax", "matplotlib", "pandas", "sklearn", "torch"} & set(modules)
    assert float(location) == pytest.approx(2, abs=1e-3)  # the data are symmetric about 2


def test_functions_show_their_signature_and_an_example():
    assert not [name for name, f in FUNCTIONS.items() if not inspect.isfunction(f)]
    assert not [name for name, f in FUNCTIONS.items() if ">>>" not in (f.__doc__ or "")]
    assert not [name for name, value in PUBLIC.items() if not value.__doc__]


def test_the_index_of_the_reference_links_to_every_public_name():
    index = (ROOT / "docs/reference/index.md").read_text("utf-8")
    assert set(re.findall(r"\]\[(jaxinfo\.[\w.]+)\]", index)) == set(PUBLIC)


def test_the_changelog_has_a_section_for_this_version():
    assert f"\n## {ji.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
