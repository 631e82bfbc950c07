"""Compilation, closure conversion, padding, sharding and export."""
