"""The base class of `Binomial` and `Multinomial`: outcome counts in repeated trials."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.checks import get_single_option
from jaxinfo.distributions.base import Discrete, PerBatch
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.exponential_family import ExponentialFamily


class Trials(Discrete, ExponentialFamily):
    _trial_family: ClassVar[type[Bernoulli] | type[Categorical]]

    total_count: PerBatch

    def __init__(self, total_count: Numbers, *, probs: Numbers = None, logits: Numbers = None):
        name, value = get_single_option(probs=probs, logits=logits)
        self._set_parameters(total_count=total_count, **{name: value})

    @property
    def probs(self) -> Array:
        """The probabilities in one trial."""
        return self._trial.probs

    @property
    def logits(self) -> Array:
        """The logits of one trial."""
        return self._trial.logits

    @property
    def log_probs(self) -> Array:
        """The normalized log-probability of each class in one trial."""
        return self._trial.log_probs

    @property
    def _trial(self) -> Bernoulli | Categorical:
        name = self._child_names[1]
        return self._trial_family.unchecked(**{name: self.parameters[name]})

    def _with_trial(self, trial: Bernoulli | Categorical) -> Self:
        return self.unchecked(total_count=self.total_count, **trial.parameters)

    def _natural(self) -> tuple[Array, ...]:
        return self._trial._natural()

    def _statistics(self, x: Array) -> tuple[Array, ...]:
        return (x,)

    def _log_normalizer(self) -> PerBatch:
        return self.total_count * self._trial._log_normalizer()

    @classmethod
    def _from_natural(cls, *natural: Array) -> dict[str, Array]:
        return {"logits": natural[0]}

    def off_boundary(self) -> Self:
        return self._with_trial(self._trial.off_boundary(self.total_count))

    def _displaced(self, step: dict[str, PyTree]) -> Self:
        return self._with_trial(self._trial._apply_trial_step(step, self.total_count))


def scale_by_trial_count(count: PerBatch, per_trial: PerBatch) -> PerBatch:
    """Return count · per_trial, which is 0 for a count of 0 even if `per_trial` is infinite."""
    return count * jnp.where(count == 0, 0, per_trial)
