"""Rounding blocks of float32 values to FP4, with the bits of `formats.rounding`: every division is correctly rounded.

Magnitudes are compared as integers, so that NaN is the largest and is not lost.
"""

import triton
import triton.language as tl

_INF = tl.constexpr(0x7F800000)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def dynamic_scale(largest_bits: tl.tensor) -> tl.tensor:
    return _one_if_zero(tl.div_rn(tl.minimum(largest_bits, _INF).to(tl.float32, bitcast=True), 2688.0))


@triton.jit
def quantize_blocks(values: tl.tensor, factor: tl.tensor) -> tl.tuple:
    """[blocks, 16 or 32] under a global scale to: their quotients by the scale, those quotients' nearest FP4
    magnitudes, and each block's scale and its byte. A block that is not finite gets a NaN scale.
    """
    largest = tl.max(magnitude_bits(values), 1)
    sound = largest < _INF
    if values.shape[1] == 16:
        factor_bits = factor.to(tl.int32, bitcast=True)
        sound &= (factor_bits > 0) & (factor_bits < _INF)
        scale = _one_if_zero(tl.div_rn(largest.to(tl.float32, bitcast=True), 6.0 * factor))
        scale = _nearest(tl.minimum(tl.maximum(scale, 2.0**-9), 448.0), 3, -6)
        byte = tl.where(sound, _bits(scale, 3, -6), 0x7F)
        quotients = tl.div_rn(values, _one_if_zero(scale * factor)[:, None])
    else:
        exponent = tl.minimum(tl.maximum((tl.minimum(largest, _INF) + (1 << 21) >> 23) - 2, 0), 252)
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
        byte = tl.where(sound, exponent, 0xFF)
        quotients = values * (254 - exponent << 23).to(tl.float32, bitcast=True)[:, None]
    quotients = tl.where(sound[:, None], quotients, 0.0)
    sizes = _nearest(tl.minimum(tl.abs(quotients), 6.0), 1, 0)
    return quotients, sizes, tl.where(sound, scale, float("nan")), byte.to(tl.uint8)


@triton.jit
def code_words(quotients: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    """What `quantize_blocks` gave, as canonical codes: int32 [blocks, words]."""
    codes = _bits(sizes, 1, 0) | tl.where(quotients < 0, 8, 0)
    return tl.sum(codes.reshape(sizes.shape[0], sizes.shape[1] // 8, 8) << 4 * tl.arange(0, 8), 2)


@triton.jit
def _one_if_zero(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 1.0, scale)


@triton.jit
def _nearest(size: tl.tensor, MANTISSA: tl.constexpr, LOWEST: tl.constexpr) -> tl.tensor:
    """To a small float whose least normal number is 2^LOWEST, by adding a number whose last place is its spacing."""
    binade = tl.maximum(size.to(tl.int32, bitcast=True) & _INF, 127 + LOWEST << 23)
    large = (binade + (23 - MANTISSA << 23)).to(tl.float32, bitcast=True)
    return size + large - large


@triton.jit
def _bits(size: tl.tensor, MANTISSA: tl.constexpr, LOWEST: tl.constexpr) -> tl.tensor:
    """Its encoding, read off once its subnormals are float32's."""
    return (size * 2.0 ** (-126 - LOWEST)).to(tl.int32, bitcast=True) >> 23 - MANTISSA
