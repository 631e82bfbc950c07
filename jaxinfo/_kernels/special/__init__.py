"""Log-densities, tails and samplers of the scalar families."""
