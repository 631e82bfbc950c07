"""Removing the effect of the conditioning variables."""
