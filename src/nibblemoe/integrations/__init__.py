"""Bindings to model and serving frameworks. A framework is imported only when its binding is used."""

from nibblemoe.integrations.transformers import load_model, register

__all__ = ["load_model", "register"]
