"""Speed and memory benchmarks. Run `python -m benchmarks.NAME --help` from the repository root."""
