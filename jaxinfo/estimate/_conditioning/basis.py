"""Least squares on an orthonormal basis that grows, with a mean for each stratum."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxinfo.estimate._data.columns import Codes

Terms = Float[np.ndarray, "_terms rows"]

_MIN_NEW_NORM = 1e-7  # relative; a term with less outside the basis is dependent on it
_MAX_LEVERAGE = 0.98


class Basis(NamedTuple):
    strata: Codes
    vectors: Terms  # orthonormal, and with mean 0 in each stratum

    @classmethod
    def from_strata(cls, strata: Codes) -> "Basis":
        return cls(strata, np.zeros((0, len(strata))))

    @property
    def residual_dof(self) -> int:
        return max(len(self.strata) - len(self.vectors) - int(self.strata.max()) - 1, 1)

    def project_out(self, terms: Terms) -> Terms:
        """Return the least-squares residuals of each of `terms`."""
        if self.strata.any():
            sizes = np.maximum(np.bincount(self.strata), 1)
            terms = np.array(
                [x - (np.bincount(self.strata, x) / sizes)[self.strata] for x in terms]
            )
        else:
            terms = terms - terms.mean(1, keepdims=True)
        return terms - (terms @ self.vectors.T) @ self.vectors

    def orthonormalize(self, terms: Terms) -> Terms:
        """Return orthonormal vectors that span what `terms` add to the basis."""
        terms = terms / (np.linalg.norm(terms, axis=1, keepdims=True) + 1e-300)
        for _ in range(2):  # the second pass removes the rounding errors that the first magnifies
            if len(terms):
                terms = self.project_out(terms)
                eigenvalues, rotation = np.linalg.eigh(terms @ terms.T)
                is_new = eigenvalues > _MIN_NEW_NORM**2 * max(eigenvalues[-1], 1)
                terms = (rotation[:, is_new] / np.sqrt(eigenvalues[is_new])).T @ terms
        return terms

    def extend(self, terms: Terms) -> "Basis":
        return self._replace(vectors=np.concatenate([self.vectors, self.orthonormalize(terms)]))

    def compute_inflation(self) -> Float[np.ndarray, " rows"]:
        """Return 1/(1 − leverage): the ratio of a row's leave-one-out error to its residual."""
        leverage = np.square(self.vectors).sum(0) + 1 / np.bincount(self.strata)[self.strata]
        return 1 / (1 - np.minimum(leverage, _MAX_LEVERAGE))
