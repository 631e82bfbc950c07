"""Nearest-neighbor searches and estimators."""
