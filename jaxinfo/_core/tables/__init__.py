"""Reading pandas, polars and Arrow tables, and their labels."""
