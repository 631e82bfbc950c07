"""A fit that only the variance floor stops does not report convergence."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxinfo as ji

pytestmark = pytest.mark.filterwarnings("ignore::jaxinfo.ConvergenceWarning")


class CustomStudentT(ji.Distribution):
    _constraints = {
        "df": ji.constraints.positive,
        "loc": ji.constraints.real,
        "scale": ji.constraints.positive,
    }

    def __init__(self, df, loc, scale):
        self._set_parameters(df=df, loc=loc, scale=scale)

    def _log_density(self, x):
        return jax.scipy.stats.t.logpdf(x, self.df, self.loc, self.scale)

    def widths(self):
        return self.scale


@pytest.mark.parametrize(
    ("family", "tails"),
    [
        (ji.GeneralizedPareto, (0.5, 2, 5)),
        (ji.StudentT, (0.5, 2, 5)),
        pytest.param(CustomStudentT, (0.5, 2), marks=pytest.mark.slow),
    ],
)
def test_heavy_tailed_fit_of_tied_rows_is_a_maximum_or_floored(family, tails):
    def make_peer(tail, loc=0, scale=1):
        return stats.t(1 / tail, loc, scale) if is_student else stats.genpareto(tail, loc, scale)

    rng, is_student, statuses = np.random.default_rng(0), family is not ji.GeneralizedPareto, set()
    for tail in tails:
        for tied_count in range(0, 90, 10):
            data = np.r_[np.zeros(tied_count), make_peer(tail).rvs(200 - tied_count, rng)]
            d = (result := ji.fit(family, data)).distribution
            fitted_tail, loc = (1 / float(d.df), float(d.loc)) if is_student else (float(d.tail), 0)
            smaller, fitted = (
                make_peer(fitted_tail, loc, factor * float(d.scale)).logpdf(data).sum()
                for factor in (0.99, 1)
            )
            assert result.status == (ji.Status.CONVERGED if smaller < fitted else ji.Status.FLOORED)
            statuses.add(int(result.status))
    assert len(statuses) == 2
