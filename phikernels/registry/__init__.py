"""The registry of ops, backends, places and kernels, and the loading of the plugins that fill it.

It stores definitions and runs no kernel. It may import `core`.
"""
