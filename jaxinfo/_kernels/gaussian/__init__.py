"""Gaussian log-densities, EM statistics and divergences. `api.py` selects the back end."""
