"""`minimise(problem, options)`, under every fit. It knows no family."""
