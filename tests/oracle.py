"""The NVFP4 layouts once more, by their index formulas, to check the adapters with code that they do not use."""

import torch

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def swizzled_size(rows, blocks):
    return -(-rows // 128) * -(-blocks // 4) * 512


def swizzled_places(rows, blocks):
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    return (row // 128 * -(-blocks // 4) + block // 4) * 512 + row % 32 * 16 + row // 32 % 4 * 4 + block % 4


def swizzled(scale_bytes, padding=0):
    flat = torch.full((swizzled_size(*scale_bytes.shape),), padding, dtype=torch.uint8)
    flat[swizzled_places(*scale_bytes.shape)] = scale_bytes.cpu()
    return flat


def decode(codes, scales):
    """Codes [N, K/2] and scales, plain or flat and swizzled, to float64 [N, K] on the CPU."""
    codes, scales = codes.view(torch.uint8).cpu().long(), scales.view(torch.uint8).cpu()
    if scales.ndim == 1:
        scales = scales[swizzled_places(len(codes), codes.shape[1] // 8)]
    nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(1)
    factors = scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, 1)
    return VALUES[nibbles % 8] * (1 - 2 * (nibbles // 8)) * factors


def error(out, expected):
    """Relative, over the whole tensor, which must have the expected shape."""
    assert out.shape == expected.shape
    return ((out.cpu().double() - expected.cpu().double()).norm() / expected.cpu().double().norm()).item()


def randn(*shape, device, dtype=torch.bfloat16, std=1.0):
    return (torch.randn(shape) * std).to(device, dtype)
