"""nibblemoe beside other libraries' kernels: `benchmarks.run` measures, and `benchmarks.report` writes it up."""
