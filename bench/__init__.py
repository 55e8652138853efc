"""Benchmarks beside the peers: `python -m bench --help`."""
