"""Models, optimizers and data loaders that train on many ranks as they would on one."""
