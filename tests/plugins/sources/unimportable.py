"""Fails on import, as a plugin does whose shared library is missing."""

raise OSError("libacme.so: cannot open shared object file")
