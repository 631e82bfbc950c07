"""Standard errors, confidence intervals and the bootstrap."""
