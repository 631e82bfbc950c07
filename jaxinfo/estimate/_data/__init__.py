"""Reading samples, and converting them to ranks."""
