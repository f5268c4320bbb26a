"""The check of the block-scaled kernels on the card that is about to use them. Our tests have never had such a card."""

from collections.abc import Callable, Hashable, Iterable

import torch

from nibblemoe.kernels.tuning.fp4 import BLOCK_SCALED_WIDTHS

_TOLERANCE = 1e-2  # of each row
_passed: set[Hashable] = set()

Results = Iterable[tuple[torch.Tensor, torch.Tensor]]


@torch.no_grad()
def check_once(spec: Hashable, device: torch.device, columns: int, run: Callable[[torch.Tensor], Results]) -> None:
    """`run(x)` gives results beside the reference's. Layers with one spec share binaries, and one check."""
    if (spec, device) in _passed:
        return
    generator = torch.Generator(device).manual_seed(0)
    for width in BLOCK_SCALED_WIDTHS:
        x = torch.randn(width - 3, columns, generator=generator, dtype=torch.bfloat16, device=device)
        for out, expected in run(x):
            distance, size = (out.float() - expected).norm(dim=-1), expected.norm(dim=-1)
            if not (distance <= _TOLERANCE * size).all():
                raise RuntimeError(
                    f"the block-scaled kernel differs from the reference by {(distance / size).max().item():.2g} on "
                    f"{device}, and will not be used: build the layer with portable=True, and please report this"
                )
    _passed.add((spec, device))
