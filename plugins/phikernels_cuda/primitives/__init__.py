"""Holds the algorithms that several op families share: sorting by key, segment reduction and rulebooks.

Nothing here registers a kernel. These modules may import each other and `runtime`, but no family.
"""
