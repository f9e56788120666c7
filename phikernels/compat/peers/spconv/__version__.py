"""The release of spconv whose interface this package has."""

__version__ = "2.3.8"
