"""Attributing a model's prediction to its input, in nats, and checking the result."""

from jaxinfo.explain.affinity import AffinitySaliency, affinity_saliency
from jaxinfo.explain.faithfulness import deletion_auc, insertion_auc
from jaxinfo.explain.layers import layer_saliency
from jaxinfo.explain.maps import heatmap
from jaxinfo.explain.saliency import Saliency, kl_saliency

__all__ = [
    "AffinitySaliency",
    "Saliency",
    "affinity_saliency",
    "deletion_auc",
    "heatmap",
    "insertion_auc",
    "kl_saliency",
    "layer_saliency",
]
