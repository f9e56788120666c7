"""torch's own operators as ops of the registry, and the two ways in which their kernels reach an unedited model.

`definitions` makes an op of an operator. `enabling` and `device` take calls from torch's dispatcher, and both hand
them to `routes`, which runs a kernel or says why none serves.
"""
