"""Programs compiled for an H100 with no card present, and their modeled cost. Nothing is run."""
