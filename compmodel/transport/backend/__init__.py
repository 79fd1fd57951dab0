"""Rounds and steps through a model's primitives."""
