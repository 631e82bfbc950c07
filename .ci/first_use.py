"""A fit, a KL and an explanation, from an installed package with no extras."""

import math
from importlib.util import find_spec
from pathlib import Path

import jaxinfo as ji

assert find_spec("matplotlib") is None
assert Path(ji.__file__).with_name("py.typed").exists()
fitted = ji.fit(ji.Normal, [1001, 1003]).distribution
assert math.isclose(ji.kl_divergence(fitted, ji.Normal(1003, 1)), 0.5, rel_tol=1e-5)
saliency = ji.explain.kl_saliency(lambda x: x, [1.0, 0.0], from_logits=True, target=0)
assert math.isclose(saliency.attribution[0], math.log(2 / (1 + math.exp(-1))), rel_tol=1e-3)
print("Works from", Path(ji.__file__).parent)
