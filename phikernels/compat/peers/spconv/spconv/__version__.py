"""The release of spconv whose interface this package has."""

__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]
