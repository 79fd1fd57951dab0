"""Turns a value into a skeleton and a list of buffers."""
