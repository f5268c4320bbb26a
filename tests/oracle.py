"""FP4 once more, by index formulas and tables, in code that the package does not use.

On the CPU most ops run their reference, which therefore cannot check them.
"""

import torch

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3_VALUES = torch.tensor([b / 512 if b < 8 else (8 + b % 8) * 2.0 ** (b // 8 - 10) for b in range(127)])


def swizzled_size(rows, blocks):
    return -(-rows // 128) * -(-blocks // 4) * 512


def swizzled_places(rows, blocks):
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    return (row // 128 * -(-blocks // 4) + block // 4) * 512 + row % 32 * 16 + row // 32 % 4 * 4 + block % 4


def swizzled(scale_bytes, padding=0):
    *stack, rows, blocks = scale_bytes.shape
    flat = torch.full((*stack, swizzled_size(rows, blocks)), padding, dtype=torch.uint8)
    flat[..., swizzled_places(rows, blocks)] = scale_bytes.view(torch.uint8).cpu()
    return flat


def nearest(sizes, table):
    """The index of the nearest entry, and of two the even one."""
    distances = (sizes.double().clamp(max=table[-1])[..., None] - table).abs()
    return ((distances == distances.amin(-1, keepdim=True)) * (2 - torch.arange(len(table)) % 2)).argmax(-1)


def encode(x, format="nvfp4", global_scale=1.0):
    """[R, K] to the bytes of its codes and plain scales, on the CPU. Quotients are float32, as the exporters' are."""
    blocks = x.cpu().float().unflatten(1, (-1, 16 if format == "nvfp4" else 32))
    largest, factor = blocks.abs().amax(2), torch.as_tensor(global_scale, dtype=torch.float32)
    if format == "nvfp4":
        ideal = largest / (6 * factor)
        scale_bytes = nearest(ideal.where(ideal != 0, 1), E4M3_VALUES).clamp(min=1)
        unit, nan = E4M3_VALUES[scale_bytes] * factor, 0x7F
    else:
        mantissa, exponent = largest.frexp()  # the mantissa is from 0.5 to 1
        scale_bytes = (127 + exponent - 3 + (mantissa >= 0.875)).where(largest != 0, 0).clamp(0, 252)
        unit, nan = torch.exp2(scale_bytes.double() - 127).float(), 0xFF
    scaled, finite = blocks / unit[..., None], largest.isfinite()
    nibbles = (nearest(scaled.abs(), VALUES) + 8 * (scaled < 0)).where(finite[..., None], 0).flatten(1)
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).byte(), scale_bytes.where(finite, nan).byte()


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
