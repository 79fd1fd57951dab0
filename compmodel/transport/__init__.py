"""Moves bytes between the ranks of a group: through shared memory, or through a model's primitives."""
