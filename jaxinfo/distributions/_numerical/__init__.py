"""Tails, quantiles, moments and modes that have no closed form."""
