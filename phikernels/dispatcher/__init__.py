"""Serves a call: binds its arguments, infers its outputs, chooses a kernel and runs it. Start at `calls`.

It may import `core`, `registry` and `tensors`.
"""
