"""Finds out why a wait does not end: which ranks have died, have left, or are late."""
