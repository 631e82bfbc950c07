"""Aligning images and volumes by mutual information or entropy."""

from jaxinfo.align.congealing import Congealing, congeal
from jaxinfo.align.registration import Registration, register

__all__ = ["Congealing", "Registration", "congeal", "register"]
