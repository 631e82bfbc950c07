import jax
import numpy as np
import optax
import pytest
from scipy import linalg, ndimage

from jaxinfo import ConvergenceWarning, align
from tests.helpers import OptionalModule, assert_close

data = OptionalModule("skimage.data")
RNG = np.random.default_rng(0)


def make_centered_affine(linear, shift, shape):
    center, matrix = (np.array(shape) - 1) / 2, np.eye(len(shape) + 1)
    matrix[:-1] = np.c_[linear, center - linear @ center + shift]
    return matrix


def make_rotation(degrees):
    return linalg.expm(np.radians(degrees) * np.array([[0, -1], [1, 0]]))


def warp_and_change_contrast(image, matrix):
    warped = ndimage.affine_transform(
        np.cos(5.0 * image / image.max()), linalg.inv(matrix), mode="nearest"
    )
    return warped + 0.1 * RNG.normal(size=image.shape)


def compute_pixel_errors(actual, matrix, shape):
    grid = np.r_[np.indices(shape).reshape(len(shape), -1), np.ones((1, np.prod(shape)))]
    return linalg.norm((np.float64(actual) - matrix) @ grid, axis=0)


@pytest.mark.parametrize(
    ("transform", "linear"),
    [("rigid", make_rotation(10)), ("affine", make_rotation(-10) @ [[1.06, 0.04], [0, 0.95]])],
)
@pytest.mark.slow
def test_registration_is_within_a_tenth_of_a_pixel(transform, linear):
    camera = data.camera()
    matrix = make_centered_affine(linear, [10, -10], camera.shape)
    moving = warp_and_change_contrast(camera, matrix)
    result = align.register(camera, moving, transform=transform)
    assert compute_pixel_errors(result.matrix, matrix, camera.shape).max() < 0.1
    expected = ndimage.affine_transform(moving, np.float64(result.matrix), order=1, mode="nearest")
    assert_close(result.aligned, expected, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_anisotropic_volume_with_adam_under_jit():
    volume, spacing = (
        ndimage.gaussian_filter(RNG.normal(size=(14, 28, 28)), (1, 2, 2)),
        np.array([2, 1, 1]),
    )
    linear = linalg.block_diag(make_rotation(6), 1) * spacing / spacing[:, None]
    matrix = make_centered_affine(linear, [1, -2, 1], volume.shape)
    moving = ndimage.affine_transform(-volume, linalg.inv(matrix), mode="nearest")
    adam = optax.adam(0.05)
    result = jax.jit(lambda a, b: align.register(a, b, spacing=spacing, optimizer=adam))(
        volume, moving
    )
    assert result.converged
    assert compute_pixel_errors(result.matrix, matrix, volume.shape).mean() < 0.1


@pytest.mark.slow
def test_register_with_shared_border_mask_and_unrelated_image():
    photo, inside = data.camera()[::8, ::8], np.pad(np.ones((56, 56)), 4)
    shifted = np.roll(photo, (3, 4), (0, 1))
    result = align.register(photo * inside, shifted * inside)
    assert_close(result.matrix[:2, 2], [3, 4], 0, 0.1)
    with pytest.warns(ConvergenceWarning):
        assert not align.register(photo * 1.0, data.moon()[::8, ::8] * 1.0).converged
    disc = np.hypot(*np.indices((64, 64)) - 31.5) < 26
    result = align.register(
        1.0 * photo * disc, 1.0 * shifted * disc, fixed_mask=disc, moving_mask=disc
    )
    assert_close(result.matrix[:2, 2], [3, 4], 0, 0.1)


@pytest.mark.slow
def test_periodic_pattern_is_registered_correctly_or_not_converged():
    coins = data.coins()[::2, ::2]
    for rows, columns in [(0, 20), (0, -25), (15, 0), (-30, 30)]:
        moving = coins[40 - rows : 115 - rows, 40 - columns : 150 - columns]
        result = align.register(coins[40:115, 40:150], moving)
        assert result.converged
        assert_close(result.matrix[:2, 2], [rows, columns], 0, 0.1)
    board = data.checkerboard()  # whose squares are 25 pixels wide
    with pytest.warns(ConvergenceWarning, match="periodic"):
        assert not align.register(board[40:115, 40:150], board[30:105, 20:130]).converged


def test_congealing_removes_jitter_and_preserves_total_intensity():
    letter = np.zeros((32, 32))
    letter[8:24, 14:18] = letter[8:12, 9:23] = 1
    letter = ndimage.gaussian_filter(letter, 0.8)
    jitter = RNG.normal(size=(20, 4))
    maps = [
        make_centered_affine(make_rotation(12 * a) * np.exp(b / 10), [2 * c, 2 * d], (32, 32))
        for a, b, c, d in jitter
    ]
    stack = np.array([ndimage.affine_transform(letter, matrix) for matrix in maps])
    result = align.congeal(stack)
    assert result.aligned.var(0).mean() < 0.02 * stack.var(0).mean()
    assert_close(result.aligned.sum((1, 2)), np.full(20, stack.sum() / 20), rtol=0.1)
    assert_close(np.linalg.det(result.matrix).prod(), 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("moving", "message"),
    [
        (np.zeros((9, 9, 3)), "color"),
        (np.ones((9, 9)), "constant"),
        (np.full((9, 9), np.nan), "missing"),
    ],
)
def test_invalid_images_raise(moving, message):
    with pytest.raises(ValueError, match=message):
        align.register(np.eye(9), moving)


def test_images_that_vary_in_shard_map_raise_a_clear_error():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    register = jax.shard_map(
        lambda image: align.register(image, image).matrix,
        mesh=mesh,
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    with pytest.raises(ValueError, match="inputs differ along the shard_map axes"):
        jax.eval_shape(register, np.ones((32, 16), np.float32))


@pytest.mark.slow
def test_registration_passes_its_curvature_to_a_second_order_optimizer():
    def compute_newton_step(gradient, state, params, *, value_fn, **_):
        curvature = jax.jvp(jax.grad(value_fn), (params,), (gradient,))[1]
        return -gradient * (gradient**2).sum() / abs((gradient * curvature).sum()), state

    newton = optax.GradientTransformationExtraArgs(lambda _: (), compute_newton_step)
    rows, columns = np.mgrid[:16, :16]
    fixed, moving = (np.exp(-((rows - x) ** 2 + 2 * (columns - 7) ** 2) / 30) for x in (7, 8.1))
    result = align.register(fixed, -moving, transform="translation", optimizer=newton)
    assert_close(result.matrix[:2, 2], [1.1, 0], rtol=0, atol=0.03)
