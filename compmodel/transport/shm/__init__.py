"""Rounds and steps between ranks that share a host."""
