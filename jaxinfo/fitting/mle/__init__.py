"""`fit`: maximum-likelihood fits of a family or a mixture."""
