"""The built-in kernels of the backend `composite`, one file for each family.

Each only dispatches other ops, so it serves every place. They import none of the NumPy kernels.
"""
