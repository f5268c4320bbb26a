from importlib.util import find_spec

# `make test-vllm` runs that folder, in an environment that has vLLM.
collect_ignore = [] if find_spec("vllm") else ["real"]
