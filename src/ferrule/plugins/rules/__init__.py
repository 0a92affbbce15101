"""Shape rules: tracing `outputs` on symbolic values, into formulas."""
