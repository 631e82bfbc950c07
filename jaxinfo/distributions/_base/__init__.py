"""The parts of `Distribution`: its core, and mixins for moments, sampling, tails and fitting."""
