"""One trial that succeeds or fails."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Data, Numbers, RowWeights, Shape
from jaxinfo._core.checks import get_single_option
from jaxinfo._core.numerics.moments import weighted_mean
from jaxinfo._core.numerics.special import clip_to_unit_interval
from jaxinfo._core.resolution import read_exact_log_odds
from jaxinfo._kernels.categorical import CategoricalParams, make_binary_params
from jaxinfo.distributions.base import PerBatch, Points
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.fit_hooks import FitTraits


class Bernoulli(Classes, builtin=True):
    """1 with probability `probs` = sigmoid(`logits`), and otherwise 0.

    Args:
        probs: of shape `batch`.
        logits: the log-odds, of shape `batch`; may be infinite.

    Example:
        >>> print(f"{ji.entropy(ji.Bernoulli(logits=0.0), base=2):.1f}")
        1.0
    """

    _constraints = {"probs": constraints.probability, "logits": constraints.logit}
    fit_traits = FitTraits("0 or 1", estimate_is_exact=True)

    def __init__(self, *, probs: Numbers = None, logits: Numbers = None):
        name, value = get_single_option(probs=probs, logits=logits)
        self._set_parameters(**{name: value})
        if name == "probs" and (exact := read_exact_log_odds(value)) is not None:
            del vars(self)[name]
            self._set_parameters(logits=exact)

    @property
    def probs(self) -> PerBatch:
        """The probability of 1."""
        return self._get_or_compute("probs", type(self)._mean, 0)

    @property
    def logits(self) -> PerBatch:
        """The log-odds of 1."""
        return self._get_or_compute("logits", type(self)._logit, 0)

    @property
    def num_classes(self) -> int:
        """Always 2."""
        return 2

    @property
    def rows(self) -> CategoricalParams:
        if "probs" in self.parameters:
            return make_binary_params(1.0, self.parameters["probs"])
        z = lax.optimization_barrier(self.parameters["logits"])
        return CategoricalParams(jnp.stack([jnp.where(z > 0, -z, 0), jnp.where(z > 0, 0, z)], -1))

    def _logit(self) -> PerBatch:
        if "logits" in self.parameters:
            return self.parameters["logits"]
        return self.class_log_probs()[..., 1] - self.class_log_probs()[..., 0]

    def _mean(self) -> PerBatch:
        return (
            self.parameters["probs"] if "probs" in self.parameters else self.class_probs()[..., 1]
        )

    def _variance(self) -> PerBatch:
        return self.class_probs()[..., 0] * self.class_probs()[..., 1]

    def _asymmetry(self) -> PerBatch:
        """1 − 2·probs."""
        if "probs" in self.parameters:
            return 1 - 2 * self.parameters["probs"]
        return -jnp.tanh(self.parameters["logits"] / 2)

    def _skewness(self) -> PerBatch:
        return self._asymmetry() / jnp.sqrt(self._variance())

    def _kurtosis(self) -> PerBatch:
        return 1 / self._variance() - 6

    def _sample(self, key: PRNGKeyArray, shape: Shape) -> Int[Array, "*shape"]:
        # Sample the rarer outcome, in the mode that resolves probabilities under 1e-7.
        probs = self.class_probs()
        is_rare = jax.random.bernoulli(key, probs.min(-1), shape, mode="high")
        return (is_rare == (probs[..., 1] < probs[..., 0])).astype(jnp.int32)

    def _natural(self) -> tuple[Array, ...]:
        return (self._logit(),)

    def _statistics(self, x: Points) -> tuple[Array, ...]:
        return (x,)

    def _log_normalizer(self) -> PerBatch:
        return -self.class_log_probs()[..., 0]

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"logits": natural[0]}

    def _estimate(self, data: Data, weights: RowWeights) -> Self:
        return self.unchecked(probs=clip_to_unit_interval(weighted_mean(data, weights)))

    def off_boundary(self, trials: Array | float = 1.0) -> Self:
        return self.unchecked(
            probs=self._mean() + 0.01 / jnp.maximum(trials, 1) * self._asymmetry()
        )

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._apply_trial_step(step, 1.0)

    def _apply_trial_step(self, step: dict[str, PyTree], trials: Array | float) -> Self:
        name = self._child_names[0]
        delta = step[name] * lax.rsqrt(jnp.maximum(trials * self._variance(), 1e-4))
        if name == "logits":
            return self._replace(logits=self.parameters[name] + delta)
        probs = self.parameters[name]
        unnormalized_prob = probs * jnp.exp(jnp.clip(delta, -30, 30))
        return self._replace(probs=unnormalized_prob / (1 - probs + unnormalized_prob))
