"""Slow links, ranks and a small training job, for the demo, the benchmarks and the tests."""
