"""Records a program's calls and times kernels on them, for `phikernels record`, `bench` and `tune`.

It may import the conformance kit and everything below it. The tuned file is read by `dispatcher/tuning.py`.
"""
