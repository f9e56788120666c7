"""Times phikernels against every installed peer: `python -m tools.benchmark --help`."""
