"""Deciding together: when to stop, and which rank goes first."""
