"""What a caller's shell-style patterns leave unquantised. A pattern that matches a module covers all that is in it."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Sequence

from nibblemoe.checkpoint.layout import Layout


def covered(patterns: Collection[str], names: Collection[str], layouts: Sequence[Layout]) -> set[str]:
    """Those of the tensors' `names`, and of the modules that hold routed experts, that are to stay as they are."""
    containers = [layout.container for layout in layouts]
    found: set[str] = set()
    for pattern in patterns:
        matches = re.compile("|".join(map(fnmatch.translate, (pattern, f"{pattern}.*")))).match
        if not (own := set(filter(matches, (*names, *containers)))):
            raise ValueError(
                f"the pattern to keep, {pattern!r}, matches nothing. It is a shell-style pattern for a module's whole "
                f"name, such as {containers[0]!r} or '*.self_attn.o_proj'"
            )
        found |= own
    for layout in layouts:
        tensors = {entry.name for entry in layout.names.values()}
        if tensors <= found:
            found.add(layout.container)
        elif layout.container not in found and (some := tensors & found):
            raise ValueError(
                f"the patterns to keep match {min(some)} but not {min(tensors - found)}, and a layer's routed experts "
                f"share one format; to keep them all, give {layout.container!r}"
            )
    if found.issuperset(containers):
        raise ValueError("the patterns to keep match the routed experts of every layer, so none would be quantised")
    return found
