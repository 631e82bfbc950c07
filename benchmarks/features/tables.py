"""Measures of joint tables and of graphs. A size is the length of each axis."""

import numpy as np
from scipy import special, stats
from sklearn.metrics import mutual_info_score

import jaxinfo as ji
from benchmarks.feature import Feature, Peer


def make_count_table(rng, size):
    """Return symmetric counts, for a table or a graph of `size` × `size`."""
    counts = np.float32(1 + rng.poisson(rng.gamma(1, 9, (size, size))))
    return (counts + counts.T,)


def compute_stationary_numpy(counts):
    system = (counts / counts.sum(1, keepdims=True, dtype=float)).T - np.eye(len(counts))
    system[0] = 1
    return np.linalg.solve(system, np.eye(len(counts))[0])


def compute_von_neumann_numpy(counts):
    laplacian = np.diag(counts.sum(1)) - counts
    return stats.entropy(np.linalg.eigvalsh(laplacian).clip(0))


def compute_information_numpy(p):
    return special.rel_entr(p, p.sum(-1, keepdims=True) * p.sum(-2, keepdims=True)).sum((-2, -1))


def make_joint_tensor(rng, size):
    return (np.float32(rng.dirichlet(np.ones(size**3)).reshape(size, size, size)),)


def compute_conditional_information_numpy(p):
    marginal = p.sum((0, 1))
    return marginal @ compute_information_numpy(np.moveaxis(p / marginal, -1, 0))


def define_table_feature(call, peer):
    """Both `call` and `peer` take a joint table of probabilities."""

    def make_joint_table(rng, size):
        (counts,) = make_count_table(rng, size)
        return (counts / counts.sum(),)

    return Feature(make_joint_table, (7, 900), call, Peer("NumPy", peer))


def define_graph_feature(call, peer):
    return Feature(make_count_table, (7, 500), call, Peer("NumPy", peer))


FEATURES = {
    "normalize, then mutual_information": Feature(
        make_count_table,
        (7, 900),
        lambda n: ji.mutual_information(ji.normalize(n, axis=(0, 1))),
        Peer("scikit-learn", lambda n: mutual_info_score(None, None, contingency=np.int64(n))),
    ),
    "joint_entropy": define_table_feature(ji.joint_entropy, lambda p: special.entr(p).sum()),
    "conditional_entropy": define_table_feature(
        lambda p: ji.conditional_entropy(p, given="rows"),
        lambda p: special.entr(p).sum() - special.entr(p.sum(1)).sum(),
    ),
    "normalized_mutual_information": define_table_feature(
        ji.normalized_mutual_information,
        lambda p: 2 * compute_information_numpy(p) / special.entr([p.sum(0), p.sum(1)]).sum(),
    ),
    "pointwise_mutual_information": define_table_feature(
        ji.pointwise_mutual_information, lambda p: np.log(p / np.outer(p.sum(1), p.sum(0)))
    ),
    "symmetric_conditional_probability": define_table_feature(
        ji.symmetric_conditional_probability, lambda p: p**2 / np.outer(p.sum(1), p.sum(0))
    ),
    "conditional_mutual_information": Feature(
        make_joint_tensor,
        (4, 90),
        ji.conditional_mutual_information,
        Peer("NumPy", compute_conditional_information_numpy),
    ),
    "stationary_distribution": define_graph_feature(
        lambda n: ji.stationary_distribution(ji.normalize(n)), compute_stationary_numpy
    ),
    "entropy_rate": define_graph_feature(
        lambda n: ji.entropy_rate(ji.normalize(n)),
        lambda n: compute_stationary_numpy(n) @ stats.entropy(n, axis=1),
    ),
    "topological_entropy": define_graph_feature(
        ji.topological_entropy, lambda n: np.log(np.abs(np.linalg.eigvals(n)).max())
    ),
    "von_neumann_entropy": define_graph_feature(ji.von_neumann_entropy, compute_von_neumann_numpy),
}
