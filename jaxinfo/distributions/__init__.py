"""The families: each file holds a density, its entropy, its KL and its start for a fit."""
