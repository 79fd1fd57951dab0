"""Tensors and arrays as bytes: their dtypes, descriptions and memory."""
