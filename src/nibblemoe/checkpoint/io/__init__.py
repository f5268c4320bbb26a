"""Files: where they come from, their tensors as one table, and how new ones are written."""

from nibblemoe.checkpoint.io.safetensors import SafetensorsTable
from nibblemoe.checkpoint.io.source import CONFIG, Folder, open_source
from nibblemoe.checkpoint.io.tensors import Entry, TensorTable

__all__ = ["CONFIG", "Entry", "Folder", "TensorTable", "open_source", "open_tensors"]


def open_tensors(source: Folder, *, download: bool = True) -> TensorTable:
    """Without `download`, a hub gives headers only."""
    return SafetensorsTable(source, download)
