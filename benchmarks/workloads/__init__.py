"""Each module here lists its benchmarks in `WORKLOADS`."""
