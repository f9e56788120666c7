"""Each built-in op's samples for `phikernels check`, and its workloads for `phikernels bench`, by family.

Samples are small and seeded. They aim at the places where kernels go wrong, not at what is typical.
"""
