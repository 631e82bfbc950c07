"""Every timed row, by name."""

from benchmarks.cases import categorical, estimate, fitting, gaussian, scale

# Fits come first, so that a first fit is timed in a fresh process.
CASES = fitting.CASES | categorical.CASES | gaussian.CASES | scale.CASES | estimate.CASES
