"""Base classes and helpers that several families share."""
