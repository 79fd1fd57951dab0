"""What `all_reduce` and `reduce` are made of: one plan, its arithmetic, and the pairing of unlike layouts."""
