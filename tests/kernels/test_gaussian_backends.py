"""The fused Gaussian kernels, of Mosaic GPU and of XLA, against NumPy in float64."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import jaxinfo as ji
from jaxinfo._kernels import backends
from jaxinfo._kernels.gaussian.api import compute_em_statistics
from jaxinfo._kernels.special.mixing import split_weights
from tests.helpers import assert_close, assert_close_in_norm, f32

pytestmark = pytest.mark.rounding

ROW_COUNT = 150  # not a multiple of any tile
MAX_XLA_DIM = 12  # the tests select Mosaic GPU for more columns than this


@pytest.fixture
def dim(request, monkeypatch):
    """Runs the fused kernels for this number of columns, with several tiles in a thread block."""
    monkeypatch.setattr(backends, "GAUSSIAN_MIN_FUSED_ROWS", ROW_COUNT)
    monkeypatch.setattr(backends, "GAUSSIAN_THREAD_BLOCKS", 4)
    monkeypatch.setattr(backends, "GAUSSIAN_DENSE_BLOCK_ELEMENTS", 2400)
    monkeypatch.setattr(backends, "GAUSSIAN_MAX_UNROLLED_DISTANCE_DIM", 10)
    if request.param <= MAX_XLA_DIM:
        request.getfixturevalue("accelerator")
    elif jax.default_backend() == "cpu" and jax.__version_info__ < (0, 12):
        pytest.skip("this interpreter cannot multiply an operand in registers")
    else:
        request.getfixturevalue("mosaic_interpreter")
        # vmap rejects a conditional with the interpreter's effect.
        if jax.default_backend() == "cpu":
            monkeypatch.setattr(backends, "run_on_backend", lambda _, mosaic_gpu: mosaic_gpu())
    return request.param


def make_problem(dim, is_diagonal, component_count=2, row_count=ROW_COUNT):
    """Overlapping components far from the origin, of condition number 1e4, in mixed units."""
    rng = np.random.default_rng(dim)
    basis = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    shared = np.linalg.cholesky(basis * np.geomspace(1, 1e4, dim) @ basis.T)
    scales = 10 ** rng.uniform(-3, 3, dim)
    shared = np.diag(scales) if is_diagonal else scales[:, None] * shared
    tril = shared @ (np.eye(dim) + np.tril(rng.normal(size=(component_count, dim, dim))) / 4 / dim)
    loc = 1e4 * scales + rng.normal(size=(component_count, dim)) @ shared.T / dim**0.5
    x = loc[0] + rng.normal(size=(row_count, dim)) @ shared.T
    scale = np.diagonal(tril, axis1=1, axis2=2) if is_diagonal else tril
    return f32(x), f32(rng.normal(size=component_count)), f32(loc), f32(scale)


def make_mixture(logits, loc, scale):
    if scale.ndim == loc.ndim:
        return ji.Mixture(ji.Categorical(logits=logits), ji.DiagonalNormal(loc, scale))
    return ji.Mixture(ji.Categorical(logits=logits), ji.MultivariateNormal(loc, scale_tril=scale))


def compute_log_prob(x, *parameters):
    return make_mixture(*parameters).log_prob(x)


class Reference:
    def __init__(self, *problem):
        x, logits, loc, scale = map(np.float64, problem)
        self.is_diagonal = scale.ndim == loc.ndim
        tril = scale[..., None] * np.eye(x.shape[1]) if self.is_diagonal else scale
        scales = np.abs(tril).max(-1, keepdims=True)
        self.whitener = np.tril(np.linalg.inv(tril / scales) / scales.mT)
        self.z = (x - loc[:, None]) @ self.whitener.mT
        log_volume = np.log(np.sqrt(2 * np.pi) * np.diagonal(tril, axis1=1, axis2=2)).sum(-1)
        self.table = -(self.z**2).sum(-1) / 2 - log_volume[:, None]
        self.mixing = special.softmax(logits)
        joint = self.table + np.log(self.mixing)[:, None]
        self.log_prob = special.logsumexp(joint, 0)
        self.responsibilities = special.softmax(joint, 0)

    def project(self, matrices):
        return np.diagonal(matrices, axis1=1, axis2=2) if self.is_diagonal else matrices

    def compute_moments(self, row_weights):
        weights = self.responsibilities * row_weights
        weighted = weights[..., None] * self.z
        return weights.sum(1), weighted.sum(1), weighted.mT @ self.z

    def compute_gradients(self, row_weights):
        totals, first, second = self.compute_moments(row_weights)
        weights = self.responsibilities * row_weights
        excess = second - totals[:, None, None] * np.eye(first.shape[1])
        return (
            -(weights[..., None] * self.z @ self.whitener).sum(0),
            totals - totals.sum() * self.mixing,
            np.einsum("ki,kij->kj", first, self.whitener),
            self.project(np.tril(self.whitener.mT @ excess)),
        )


# A float32 factor limits these to a few roundings times the root of the condition number.
FACTOR_RTOL = 4 * np.finfo(np.float32).eps * 1e4**0.5
# Odd, ragged and padded numbers of columns, in one block and in several.
SHAPES = [(3, False), (5, True), (12, True), (11, False), (20, False), (34, True), (66, False)]
parametrize_backends = pytest.mark.parametrize("dim", [3, 16], indirect=True)


@pytest.mark.parametrize(("dim", "is_diagonal"), SHAPES, indirect=["dim"])
def test_log_density_and_gradients(dim, is_diagonal):
    problem = make_problem(dim, is_diagonal)
    cotangent = f32(np.random.default_rng(0).normal(size=ROW_COUNT))

    @jax.jit
    def compute(*problem):
        value, pull_back = jax.vjp(compute_log_prob, *problem)
        return value, pull_back(cotangent)

    (value, gradients), reference = compute(*problem), Reference(*problem)
    assert_close_in_norm(value, reference.log_prob)
    for gradient, expected in zip(gradients, reference.compute_gradients(cotangent), strict=True):
        assert_close_in_norm(gradient, expected, FACTOR_RTOL)


@pytest.mark.parametrize(
    ("dim", "is_diagonal"), [(3, False), (12, True), (9, False), (13, False)], indirect=["dim"]
)
def test_em_statistics(dim, is_diagonal):
    x, *parameters = make_problem(dim, is_diagonal)
    row_weights = f32(np.random.default_rng(0).integers(3, size=ROW_COUNT))

    @jax.jit
    def compute(x, mixture):
        mixing = split_weights(mixture.mixing.rows)
        return compute_em_statistics(
            mixture.components.get_whitening_transform(), mixing, x, row_weights
        )

    statistics, reference = compute(x, make_mixture(*parameters)), Reference(x, *parameters)
    totals, first, second = reference.compute_moments(row_weights)
    assert_close(statistics.log_likelihood, reference.log_prob @ row_weights)
    assert_close_in_norm(statistics.totals, totals, FACTOR_RTOL)
    assert_close_in_norm(statistics.first, first, FACTOR_RTOL)
    assert_close_in_norm(statistics.second, reference.project(second))


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("column_count", [9, 35])
def test_many_diagonal_components_under_xla(column_count, monkeypatch):
    monkeypatch.setattr(backends, "GAUSSIAN_MIN_FUSED_ROWS", ROW_COUNT)
    problem = make_problem(column_count, True, backends.GAUSSIAN_MIN_TRANSPOSED_COMPONENTS)
    assert_close_in_norm(jax.jit(compute_log_prob)(*problem), Reference(*problem).log_prob)


@pytest.mark.parametrize("dim", [3, 11, 34], indirect=True)
def test_table_with_nonfinite_rows_and_a_shared_factor(dim):
    x, logits, loc, tril = make_problem(dim, False, component_count=3)
    expected = Reference(x, logits, loc, tril[[0] * 3]).table.T
    x[0, 1], x[1, -1], x[2, 0], x[-1, 0] = np.inf, -np.inf, np.nan, 1e30
    table = jax.jit(lambda: ji.MultivariateNormal(loc, scale_tril=tril[0]).log_prob(x[:, None]))()
    assert_close_in_norm(table[3:-1], expected[3:-1])
    np.testing.assert_array_equal(table[[0, 1, 2, -1], 2], [-np.inf, -np.inf, np.nan, -np.inf])


@parametrize_backends
def test_jvp(dim):
    problem = make_problem(dim, False)
    tangents = [f32(np.cos(x) * x) for x in problem]
    tangent = jax.jit(partial(jax.jvp, compute_log_prob))(problem, tuple(tangents))[1]
    gradients = Reference(*problem).compute_gradients(np.arange(ROW_COUNT) == 7)
    terms = np.concatenate([(x * y).ravel() for x, y in zip(gradients, tangents, strict=True)])
    assert_close(tangent[7], terms.sum(), atol=1e-5 * np.abs(terms).sum())


@parametrize_backends
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_hessian_in_the_mean(dim, outer):
    x, logits, loc, tril = make_problem(dim, False, component_count=1)

    def compute(loc):
        return ji.MultivariateNormal(loc, scale_tril=tril[0]).log_prob(x).mean()

    whitener = Reference(x, logits, loc, tril).whitener[0]
    hessian = jax.jit(outer(jax.grad(compute)))(loc[0])
    assert_close_in_norm(hessian, -whitener.T @ whitener, FACTOR_RTOL)


@parametrize_backends
def test_gradient_of_vmap(dim):
    x, logits, loc, tril = make_problem(dim, False, row_count=2 * ROW_COUNT)

    def compute(loc):
        batched = jax.vmap(compute_log_prob, (0, None, None, None))
        return batched(x.reshape(2, ROW_COUNT, dim), logits, loc, tril).sum()

    value, gradient = jax.jit(jax.value_and_grad(compute))(loc)
    reference = Reference(x, logits, loc, tril)
    assert_close(value, reference.log_prob.sum())
    assert_close_in_norm(gradient, reference.compute_gradients(1)[2], FACTOR_RTOL)


def list_mosaic_kernels(function, *args):
    """The names of the Mosaic GPU kernels in `function`, lowered for CUDA."""
    with ji.kernel_backend("mosaic_gpu"):
        module = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r"gaussian_(distances|moments|row_gradient)", module))


def compute_loss(*problem):
    return compute_log_prob(*problem).sum()


requires_hopper_or_no_gpu = pytest.mark.skipif(
    backends.get_compute_capability() not in ("9.0", None), reason="the kernels need Hopper"
)
LARGE_ROW_COUNT = 1 << 16


@requires_hopper_or_no_gpu
@pytest.mark.parametrize(("column_count", "is_diagonal"), [(13, False), (50, False), (20, True)])
def test_lowering_for_cuda(column_count, is_diagonal):
    problem = make_problem(column_count, is_diagonal, row_count=LARGE_ROW_COUNT + 1)
    kernels = list_mosaic_kernels(jax.grad(compute_loss, (0, 2)), *problem)
    assert kernels == {"distances", "moments", "row_gradient"}


@pytest.mark.parametrize(
    ("column_count", "row_count", "dtype"),
    [(16, LARGE_ROW_COUNT, "float64"), (16, 50, "float32"), (129, LARGE_ROW_COUNT, "float32")],
)
def test_other_inputs_run_under_xla(column_count, row_count, dtype, float64):
    x, *parameters = make_problem(column_count, True, row_count=row_count)
    assert not list_mosaic_kernels(compute_loss, x.astype(dtype), *parameters)


def make_sharded_gradient(mesh):
    def compute(x, *parameters):
        return jax.lax.psum(compute_loss(x, *parameters), "rows")

    specs = P("rows"), P(), P(), P()
    return jax.grad(jax.shard_map(compute, mesh=mesh, in_specs=specs, out_specs=P()), (0, 1, 2, 3))


@pytest.mark.parametrize("dim", [3], indirect=True)
def test_gradients_in_shard_map(dim):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))
    problem = make_problem(dim, False, row_count=mesh.size * ROW_COUNT)
    gradients = jax.jit(make_sharded_gradient(mesh))(*problem)
    for gradient, expected in zip(gradients, Reference(*problem).compute_gradients(1), strict=True):
        assert_close_in_norm(gradient, expected, FACTOR_RTOL)


@requires_hopper_or_no_gpu
def test_sharded_rows_use_mosaic_only_in_shard_map():
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))
    x, *parameters = make_problem(16, False, row_count=LARGE_ROW_COUNT)
    x = jax.device_put(x, NamedSharding(mesh, P("rows")))
    assert len(list_mosaic_kernels(make_sharded_gradient(mesh), x, *parameters)) == 3
    assert bool(list_mosaic_kernels(compute_loss, x, *parameters)) == (mesh.size == 1)


@pytest.mark.gpu
@pytest.mark.parametrize("column_count", [3, 20])
def test_fit_of_separated_clusters_gives_their_sample_moments(column_count):
    noise = np.random.default_rng(0).normal(size=(2, LARGE_ROW_COUNT + 1, column_count))
    clusters = f32(noise + np.array([-20, 20])[:, None, None])
    start = ji.Mixture([0.5, 0.5], ji.MultivariateNormal(clusters[:, 0], np.eye(column_count)))
    with ji.kernel_backend("mosaic_gpu"):
        fitted = ji.fit(start, np.concatenate(clusters)).params.components
    assert_close(fitted.loc, np.float64(clusters).mean(1))
    assert_close_in_norm(fitted.cov, [np.cov(x.T, ddof=0) for x in clusters])
