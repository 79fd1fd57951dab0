"""The control channel: it carries rounds, payloads short of the bulk, messages and health between the ranks."""
