"""The float32 error of jaxinfo and of each peer against mpmath, on the same inputs."""

import importlib

import jax
import matplotlib.pyplot as plt
import mpmath as mp
import numpy as np

import jaxinfo as ji
from benchmarks.case import JAXINFO
from benchmarks.workloads.categorical import compute_kl_optax

SIZES = 10.0 ** np.arange(-2, 8.1, 0.5)
DISTANCES = 10.0 ** np.arange(-5, 0.1, 0.125)
MODULES = {
    JAXINFO: "jaxinfo",
    "distrax": "distrax",
    "TFP": "tensorflow_probability.substrates.jax.distributions",
    "NumPyro": "numpyro.distributions",
    "PyTorch": "torch.distributions",
}
COLUMNS = [JAXINFO, "optax", *list(MODULES)[1:]]


def _make_logit_pairs():
    rng = np.random.default_rng(0)
    distances = 10.0 ** np.arange(-6, 2.01, 0.05)
    a = 2 * rng.normal(size=(len(distances), 100))
    return np.float32([a, a + distances[:, None] * rng.normal(size=a.shape)])


def _compute_categorical_kl(a, b):
    p, q = ([mp.exp(float(z)) for z in row] for row in (a, b))
    logs = mp.fsum(x * mp.log(x / y) for x, y in zip(p, q, strict=True))
    return logs / mp.fsum(p) + mp.log(mp.fsum(q) / mp.fsum(p))


def _compute_log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def _compute_beta_entropy(a, b):
    return _compute_log_beta(a, b) - sum(
        (x - 1) * (mp.digamma(x) - mp.digamma(a + b)) for x in (a, b)
    )


def _compute_beta_kl(a, b, c, d):
    digamma_terms = (x * (mp.digamma(y) - mp.digamma(a + b)) for x, y in [(a - c, a), (b - d, b)])
    return _compute_log_beta(c, d) - _compute_log_beta(a, b) + sum(digamma_terms)


def _compute_gamma_kl(a, r, b, s):
    shape_terms = (a - b) * mp.digamma(a) - mp.loggamma(a) + mp.loggamma(b)
    return shape_terms + b * mp.log(r / s) + a * (s - r) / r


NEARBY_PAIRS = [(a, 3 * a, a * (1 + d), 3 * a) for a in SIZES for d in DISTANCES[::4]]

# (family, measure): the arguments of every trial, and the reference function.
SWEEPS = {
    ("Normal", "KL"): (
        [(1, 3, 1, 3 * (1 + d)) for d in DISTANCES],
        lambda m, s, n, t: mp.log(t / s) + (s**2 + (m - n) ** 2) / (2 * t**2) - 0.5,
    ),
    ("Gamma", "KL"): (NEARBY_PAIRS, _compute_gamma_kl),
    ("Beta", "KL"): (NEARBY_PAIRS, _compute_beta_kl),
    ("Gamma", "entropy"): (
        [(a, 1) for a in SIZES],
        lambda a, _: a + mp.loggamma(a) + (1 - a) * mp.digamma(a),
    ),
    ("Beta", "entropy"): ([(a, 3 * a) for a in SIZES], _compute_beta_entropy),
    ("Poisson", "log-probability"): (
        [(rate, np.round(rate + rate**0.5)) for rate in SIZES],
        lambda rate, k: k * mp.log(rate) - rate - mp.loggamma(k + 1),
    ),
    ("StudentT", "log-probability"): (
        [(df, 0, 1, 1) for df in SIZES],
        lambda df, *_: (
            -_compute_log_beta(df / 2, 0.5) - mp.log(df) / 2 - (df + 1) / 2 * mp.log1p(1 / df)
        ),
    ),
}


def _evaluate(library, family, measure, arguments):
    module = importlib.import_module(MODULES[library])
    convert = importlib.import_module("torch").tensor if library == "PyTorch" else jax.numpy.asarray
    arguments, family_type = [convert(x) for x in arguments], getattr(module, family)
    if measure == "log-probability":
        return family_type(*arguments[:-1]).log_prob(arguments[-1])
    if measure == "entropy":
        return (
            ji.entropy(family_type(*arguments))
            if library == JAXINFO
            else family_type(*arguments).entropy()
        )
    if family == "Categorical":
        p, q = (family_type(logits=z) for z in arguments)
    else:
        p, q = family_type(*arguments[:2]), family_type(*arguments[2:])
    return p.kl_divergence(q) if library == "distrax" else module.kl_divergence(p, q)


def _compute_errors(family, measure, arguments, expected):
    """Return each library's relative errors, or a status string if it has no result."""
    scale = np.abs(expected) if measure == "KL" else np.maximum(np.abs(expected), 1)
    result = {"optax": "–"}
    if family == "Categorical":
        result["optax"] = np.abs(np.float64(compute_kl_optax(*arguments)) - expected) / scale
    for library in MODULES:
        try:
            values = np.asarray(_evaluate(library, family, measure, arguments), np.float64)
            result[library] = np.abs(values - expected) / scale
        except ModuleNotFoundError:
            result[library] = "not installed"
        except (AttributeError, NotImplementedError):
            result[library] = "–"
    return result


def _print_row(title, errors):
    cells = (e if isinstance(e, str) else f"{np.max(e):.1e}" for e in map(errors.get, COLUMNS))
    print(f"| {title} | {' | '.join(cells)} |")


@mp.workdps(60)
def print_report(figure_path):
    print("### Worst relative error in float32\n")
    print(f"| Sweep | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    logits = _make_logit_pairs()
    true_kl = np.float64([_compute_categorical_kl(a, b) for a, b in zip(*logits, strict=True)])
    categorical_errors = _compute_errors("Categorical", "KL", logits, true_kl)
    _print_row("Categorical KL", categorical_errors)
    for (family, measure), (rows, reference) in SWEEPS.items():
        rows = np.float32(rows)
        expected = np.float64([reference(*map(mp.mpf, row.tolist())) for row in rows])
        _print_row(f"{family} {measure}", _compute_errors(family, measure, rows.T.copy(), expected))

    figure, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for library in COLUMNS:
        if not isinstance(categorical_errors[library], str):
            style = {"color": "black", "marker": "o"} if library == JAXINFO else {"marker": "."}
            ax.loglog(
                true_kl,
                np.maximum(categorical_errors[library], 1e-9),
                ls="",
                ms=4,
                label=library,
                **style,
            )
    ax.set(xlabel="true KL (nats)", ylabel="relative error", title="KL of 100 float32 logits")
    ax.legend()
    figure.savefig(figure_path, dpi=100)
    print(f"\nSaved {figure_path}")
