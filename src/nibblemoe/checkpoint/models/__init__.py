"""Models: what a config says of the routed experts, and what their tensors are called."""
