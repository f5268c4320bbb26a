"""Shapes, random inputs and timers, shared by `nibblemoe bench`, the benchmarks and the tests. Not a public API."""
