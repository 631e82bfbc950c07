"""Loops over blocks of rows, batch elements and independent items."""
