"""`fit_model`: fits of a conditional model."""
