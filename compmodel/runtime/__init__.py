"""Which job this rank is in: launchers, the registry of backends, starting and ending, and spawning."""
