"""What `gangline bench` measures, and how. The benchmarks in `bench/` share its timing loop."""
