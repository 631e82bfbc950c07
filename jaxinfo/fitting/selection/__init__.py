"""Model comparison and goodness of fit."""
