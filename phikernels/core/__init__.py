"""The basic types: dtypes, layouts, tensor metadata, places, attribute types and size limits.

Nothing here knows about ops or kernels. It imports only `phikernels.errors`.
"""
