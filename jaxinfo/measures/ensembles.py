"""The disagreement between the members of an ensemble."""

from jaxinfo._core.arrays import Numbers
from jaxinfo._core.checks import check_count, mask_invalid
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tracing.jit import compiled
from jaxinfo._core.units import convert_log_base
from jaxinfo._kernels import categorical
from jaxinfo._kernels.loops.blocks import map_rows
from jaxinfo.distributions._shared.indexing import make_axis_mover
from jaxinfo.distributions._shared.rowwise import Rowwise
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.classes import Classes
from jaxinfo.distributions.independent import Independent
from jaxinfo.measures.operands import Operand, as_operand


@defer_checks
def ensemble_information(
    members: Operand, *, axis: int = 0, base: Numbers | None = None
) -> PerBatch:
    """The entropy of the members' mean minus their mean entropy ("BALD"), with no cancellation.

    It is the mutual information between the class and the member. Members that are padding are
    ignored.

    Args:
        members: a batch of distributions over classes, or their probabilities.
        axis: the batch axis of the members.
        base: the base of the logarithm; 2 gives bits.

    Returns:
        An array with the other batch axes.

    Raises:
        NotImplementedError: if `members` is not a distribution over classes.
        ValueError: if `axis` is not a non-empty batch axis.

    Example:
        >>> print(f"{ji.ensemble_information([[1, 0], [0, 1]], base=2):.1f}")
        1.0
    """
    d = as_operand(members, "members")
    if not isinstance(d, Classes):
        raise NotImplementedError(
            f"`members` must be over classes, not {type(d).__name__}. For densities, take the mean "
            "entropy from `quadrature_entropy` (for scalars) or `monte_carlo_entropy` of their "
            "`Mixture`."
        )
    ndim = len(d.batch_shape)
    if not ndim or not d.batch_shape[check_count(axis, "axis", -ndim, maximum=ndim - 1)]:
        raise ValueError(f"`members` needs an axis of members, but its batch is {d.batch_shape}.")
    if axis < -1 and not isinstance(members, Distribution):
        raise ValueError(
            f"`axis` of {axis} is ambiguous for an array, whose last axis is the classes. "
            "Count from 0."
        )
    return convert_log_base(_ensemble_information(d, axis), base)


@compiled("axis")
def _ensemble_information(d: Classes, axis: int) -> PerBatch:
    members = Independent(d.cast(d.float_type).map_batch(make_axis_mover(axis, d.batch_shape)), 1)
    row_size = members.event_shape[0] * d.num_classes
    rowwise = Rowwise((members,), members.batch_shape)

    def evaluate_block(block: Independent) -> PerBatch:
        assert isinstance(block.base, Classes)
        return map_rows(categorical.ensemble_information, block.base.rows, row_size)

    if rowwise.layer_inputs:  # a layer's logits are computed in larger blocks than the kernel's
        value = rowwise.map(evaluate_block)
    else:
        value = rowwise.with_batch_axes(evaluate_block(*rowwise.arguments(*rowwise.rows)))
    return mask_invalid(value, members.is_valid())
