"""Iluvatar's `ixformer`."""
