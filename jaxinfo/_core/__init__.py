"""Utilities shared by every layer: pytrees, validation, dtypes, tracing and special functions."""
