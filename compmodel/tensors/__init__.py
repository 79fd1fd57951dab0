"""Tools for tensors: ragged batches, casts and JSON messages."""
