"""A block of a linear layer with a `softcap`, which also stores the uncapped logits."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxinfo._core import constraints
from jaxinfo._kernels.categorical import CategoricalParams, PerClass
from jaxinfo._kernels.linear_loss.layer import compute_soft_cap_error
from jaxinfo.distributions.base import PerBatch
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.classes import Classes


class CappedCategorical(Categorical, builtin=True):
    _constraints = Categorical._constraints | {
        "uncapped": constraints.logits.non_trainable(),
        "softcap": constraints.positive.non_trainable(),
    }

    uncapped: PerClass
    softcap: PerBatch

    def is_valid(self) -> Bool[Array, "*batch"]:
        return constraints.positive.is_satisfied(self.temperature)

    def get_rows_relative_to(self, other: Classes) -> CategoricalParams:
        rows = self.rows
        if not isinstance(other, CappedCategorical):
            return rows
        cap = jnp.where(self.softcap == other.softcap, self.softcap, jnp.nan)[..., None]
        before, after = (other.uncapped, self.uncapped), (other.rows.values, rows.values)
        return replace(rows, log_lo=compute_soft_cap_error(before, after, cap))
