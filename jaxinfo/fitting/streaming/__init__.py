"""`fit_stream`: fits of data that does not fit in memory."""
