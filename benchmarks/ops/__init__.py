"""The single ops against their baselines. A family is a module here with a function `rows()`."""
