"""Messages between two ranks, which are independent of collectives and of each other."""
