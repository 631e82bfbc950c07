"""Tuned numerical kernels: arrays in, arrays out, no checks."""
