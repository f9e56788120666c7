"""The Tensor class, and the functions that build, convert and compare dense, sparse and ragged tensors.

It may import `core`, and `registry` to find the plugin that manages a place's memory.
"""
