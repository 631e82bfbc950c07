"""Special functions, compensated arithmetic and closed-form derivative rules."""
