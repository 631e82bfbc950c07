"""Losses through an output layer, computed block by block."""
