"""Helpers for testing distributed code."""
