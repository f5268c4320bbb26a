"""The single ops against their baselines. Every module here but `harness` is a family, with a function `rows()`."""
