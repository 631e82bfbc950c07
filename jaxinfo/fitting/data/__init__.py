"""Reading and validating the model and the rows of a fit."""
