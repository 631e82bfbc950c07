"""Reading a model's output and the target that it is compared with."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxinfo._core.arrays import as_float, compute_dtype, pad_rank, read_numbers, upcast_half
from jaxinfo._core.checks import mask_invalid, on_invalid
from jaxinfo._core.deferred_checks import suspend_deferral
from jaxinfo._core.tracing.closures import TracedFunction
from jaxinfo._core.tracing.jit import compiled
from jaxinfo.distributions.base import Distribution
from jaxinfo.distributions.bernoulli import Bernoulli
from jaxinfo.distributions.categorical import Categorical
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.linear_categorical import LinearCategorical
from jaxinfo.measures.closed_forms import find_kl
from jaxinfo.measures.monte_carlo import check_comparable, sample_log_ratios
from jaxinfo.measures.operands import as_operand, as_pair

Model = Callable[[Any], Any]
Target = Distribution | Array  # a distribution, or an outcome such as a class

_SAMPLE_COUNT = 1024


def _check_output(output: Any, from_logits: bool) -> None:
    if isinstance(output, Distribution):
        if from_logits:
            raise ValueError("`model` returns a distribution, so omit `from_logits`.")
    elif not isinstance(output, jax.Array):
        raise TypeError(
            f"`model` must return one array or a jaxinfo distribution, not {type(output).__name__}."
        )
    elif output.shape[-1:] in ((), (1,)):
        raise ValueError(
            "`model` returns a single number, and one class has no information. Return "
            "`Bernoulli(logits=z)` for a binary classifier, or `Normal(y, scale)` for a regression."
        )


def read_model(
    model: Model, x: PyTree, from_logits: bool, with_rules: bool = True
) -> TracedFunction:
    """Trace `model` as a function from an input shaped like `x` to a distribution."""

    def predict(x: PyTree) -> Distribution:
        output = model(x)
        _check_output(output, from_logits)
        if isinstance(output, Distribution):
            return output.simplify()
        name = "logits" if from_logits else "probs"
        return Categorical.unchecked(**{name: as_float(output, "model(x)")})

    return TracedFunction.from_callable(predict, x, with_rules=with_rules)


evaluate = compiled()(TracedFunction.__call__)


def predict_and_check(model: TracedFunction, x: PyTree) -> Distribution:
    prediction = evaluate(model, x)
    if isinstance(prediction, Categorical) and "probs" in prediction.parameters:
        try:
            with suspend_deferral():
                as_operand(prediction.parameters["probs"], "model(x)")
        except ValueError as error:
            raise ValueError(f"Pass from_logits=True if `model` returns logits. {error}") from None
    return prediction


def _is_out_of_support(prediction: Distribution, outcome: Array) -> Array:
    return ~prediction.in_support(outcome)


def read_target(target: Any, prediction: Distribution) -> Target:
    if target is None:
        return prediction
    is_probabilities = (
        isinstance(prediction, Categorical)
        and not isinstance(target, Distribution)
        and read_numbers(target, "target").ndim > len(prediction.batch_shape)
    )
    if isinstance(target, Distribution) or is_probabilities:
        target, prediction = as_pair(target, prediction, ("target", "model(x)"))
        check_comparable(target, prediction)
        batch_shape = target.batch_shape
    else:
        target = prediction.read_points(target, "target")
        batch_shape = target.shape[: target.ndim - len(prediction.event_shape)]

        @on_invalid(_is_out_of_support, prediction, target)
        def _(_: np.ndarray) -> None:
            class_count = getattr(prediction, "num_classes", None)
            requirement = (
                f"a class from 0 to {class_count - 1}" if class_count else "in the model's support"
            )
            raise ValueError(f"`target` must be {requirement}, but it is {np.asarray(target)}.")

    if np.broadcast_shapes(batch_shape, prediction.batch_shape) != prediction.batch_shape:
        raise ValueError(
            f"`target` is a batch of shape {batch_shape}. Use jax.vmap for several targets."
        )
    return target


def read_logit_target(target: Any, prediction: Distribution) -> Target:
    """Like `read_target`, for `score="logit"`. The default is the predicted class."""
    is_categorical = isinstance(prediction, Categorical | LinearCategorical)
    has_logits = is_categorical and "probs" not in prediction.parameters
    if not (has_logits or isinstance(prediction, Bernoulli)):
        raise ValueError(
            'score="logit" needs the logits of classes: `model` must return them, with '
            "from_logits=True, or return `Categorical(logits=z)` or a `Bernoulli`."
        )
    target = read_target(prediction.mode() if target is None else target, prediction)
    if isinstance(target, Distribution) and not isinstance(target, Classes):
        raise ValueError(f'score="logit" does not take a {type(target).__name__} as `target`.')
    return target


def _get_target_logit(target: Any, prediction: Any) -> Float[Array, ""]:
    """Return the logit of a class, or its mean under a distribution, summed over the outputs."""
    logits = upcast_half(prediction.logits)
    if isinstance(prediction, Bernoulli):
        logits = jnp.stack([-logits, logits], -1)  # the log-odds of each outcome
    if isinstance(target, Distribution):
        weights, is_valid = cast(Classes, target).class_probs(), target.is_valid()
    else:
        weights = jax.nn.one_hot(target.astype(int), logits.shape[-1], dtype=logits.dtype)
        is_valid = prediction.in_support(target)
    weights = pad_rank(weights, logits.ndim)
    values = (weights * jnp.where(weights > 0, logits, 0)).sum(-1)
    return mask_invalid(mask_invalid(values, is_valid), prediction.is_valid()).sum()


def compute_score(score: str, target: Target, prediction: Distribution) -> Float[Array, ""]:
    """Return the attributed quantity, which increases as `prediction` approaches `target`."""
    if score == "kl":
        return -compute_divergence(target, prediction)
    return _get_target_logit(target, prediction)


def compute_divergence(target: Target, prediction: Distribution) -> Float[Array, ""]:
    """Return KL(target‖prediction), or an outcome's surprisal, summed over the model's outputs."""
    dtype = compute_dtype(target, prediction)
    q = prediction.cast(dtype)
    if not isinstance(target, Distribution):
        outcome = target.astype(dtype)
        return mask_invalid(
            -q.unchecked_log_prob(outcome), q.is_valid() & q.in_support(outcome)
        ).sum()
    p = target.cast(dtype)
    if closed_form := find_kl(p, q):
        values = closed_form(p, q)
    else:
        # A fixed key makes the estimate a smooth function of the input.
        values = sample_log_ratios(p, q, jax.random.key(0), _SAMPLE_COUNT, matched=True).mean(0)
    return mask_invalid(values, p.is_valid() & q.is_valid()).sum()
