"""The names and signatures of other kernel libraries, as adapters over `nibblemoe.ops` and the layers."""

from nibblemoe.compat.names import install

__all__ = ["install"]
