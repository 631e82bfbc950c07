"""The KL between scalar normals."""

from jaxinfo._core.numerics.derivatives import Linearization, define_jvps
from jaxinfo._core.numerics.special import Elementwise, expand_log_ratio, quotient


@define_jvps
def normal_divergence(
    p_loc: Elementwise, p_scale: Elementwise, q_loc: Elementwise, q_scale: Elementwise
) -> Linearization:
    """u − log(1 + u) + (u² + z²)/2, where 1 + u is the ratio of scales and z the standard score."""
    u, z = quotient(p_scale - q_scale, q_scale), quotient(p_loc - q_loc, q_scale)
    ratio = expand_log_ratio(p_scale, q_scale, p_scale - q_scale)
    return ratio.compute_deviance(u, 1) + (u * u + z * z) / 2, (
        lambda dot: quotient(z, q_scale) * dot,
        lambda dot: (quotient(u, q_scale) + quotient(u, p_scale)) * dot,
        lambda dot: -quotient(z, q_scale) * dot,
        lambda dot: -quotient(u * (2 + u) + z * z, q_scale) * dot,
    )
