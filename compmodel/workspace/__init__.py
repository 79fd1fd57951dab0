"""Named state that ranks keep in step, and formulas over it."""
