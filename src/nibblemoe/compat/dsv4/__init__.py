"""The output projection of DeepSeek-V4's attention, under the names of the `dsv4` package."""
