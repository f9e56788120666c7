"""Crossing between torch's tensors and ours: memory, devices, streams, and the cache of frozen indices."""
