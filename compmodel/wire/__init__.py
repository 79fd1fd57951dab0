"""Turns a value into skeleton bytes and buffers, and back. No I/O happens here."""
