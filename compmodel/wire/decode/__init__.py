"""Allocates the buffers that a message announces, and rebuilds its value."""
