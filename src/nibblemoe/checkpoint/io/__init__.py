"""Files: where they come from, how their tensors are read, and how new ones are written."""
