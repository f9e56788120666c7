"""Makes an op a torch operator, which graphs can hold: schemas, symbolic sizes, and `torch.library`."""
