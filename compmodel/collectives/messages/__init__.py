"""`send` and `recv`: values over the message engine."""
