"""compmodel as a backend of `torch.distributed`."""
