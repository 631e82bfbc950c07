"""Fitting: the problems that `_solver` minimizes, their results, and their uncertainty."""
