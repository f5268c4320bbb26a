"""The GPU's weight layout, and its inverse.

Weights are int32 [E, rows / 32, K / 64, record], with rows and K padded by zeros to multiples of 64. A record holds
32 rows by 64 columns as two tiles of 16 rows, and then their scales:

    word    0 .. 127          128 .. 255        256 .. 287 (NVFP4), 256 .. 271 (MXFP4)
            tile 0            tile 1            scales

Lane (g, t) of a warp, g < 8 and t < 4, owns columns 16 t .. 16 t + 15 of rows g and g + 8 of each tile. That is one
128-bit load a tile, and one word of scales (tile 0 row g, row g + 8, tile 1 row g, row g + 8), which for MXFP4
lanes t and t + 1 share.

Rows are ordered so that the results which a lane holds after the GEMM lie side by side in the output:

    plain   output position 4 g + 2 tile + half   of each 32, from row g + 8 half
    gated   output position 2 g + tile            of each 16, the gate from row g and up from row g + 8

Tensor cores take column 16 t + 2 j + b of a record from position 8 j + 2 t + b of the tokens in shared memory. A
GEMM that feeds another puts its rows at those positions.

Scale bytes are unsigned E5M3, 2^(e - 15) (1 + m / 8), times a power of two that moves into the matrix's factor and
gives its largest scale e = 30. That holds every E4M3 scale, and MXFP4 scales within `MXFP4_SPAN` of the largest.
Otherwise the GEMM keeps full-range E8M0 bytes. E5M3 has no zero and no sign, so both move into the codes.
"""

from functools import lru_cache

import torch
from torch.nn import functional

from nibblemoe.formats import MXFP4, NVFP4, Fp4Tensor
from nibblemoe.kernels.spec import Geometry, Packed

GROUP_ROWS = 32
STEP_COLUMNS = 64
CODE_WORDS = 256
MXFP4_SPAN = 24  # binades below the largest scale at which code * scale is still exact in float16
_TOP_EXPONENT = 30  # of E5M3: dequantising gives code * 2^(e - 29) (1 + m / 8), which stays finite in float16
_NVFP4_SHIFT = 7  # of a matrix that has NVFP4's largest scale, 448, which is stored as 3.5
MAX_NVFP4_GLOBAL_SCALE = 2.0 ** (127 - _NVFP4_SHIFT)

# Where the four pairs of codes in a word keep their magnitude and their sign. Even columns are in bits 0 to 15.
_MAGNITUDE_AND_SIGN_BITS = ((0, 13), (3, 12), (6, 15), (9, 14))


def padded(size: int) -> int:
    return -(-size // STEP_COLUMNS) * STEP_COLUMNS


def record_words(block: int) -> int:
    return CODE_WORDS + GROUP_ROWS * STEP_COLUMNS // block // 4


class RecordLayout:
    def __init__(self, geometry: Geometry, device: torch.device):
        self.geometry = geometry
        self.full_range = False
        self._groups = padded(geometry.rows) * geometry.matrices // GROUP_ROWS
        self._steps = padded(geometry.columns) // STEP_COLUMNS
        self._global_scales = torch.ones(geometry.experts, geometry.matrices, dtype=torch.float32, device="cpu")
        self._shifts = torch.zeros(geometry.experts, geometry.matrices, dtype=torch.int32, device="cpu")
        self._device = device

    def allocate(self, biased: bool) -> Packed:
        experts, device = self.geometry.experts, self._device
        shape = experts, self._groups, self._steps, record_words(self.geometry.format.block)
        return Packed(
            torch.empty(shape, dtype=torch.int32, device=device),
            torch.empty(experts, self.geometry.matrices, dtype=torch.float32, device=device),
            torch.empty(experts, self._groups * GROUP_ROWS, dtype=torch.float32, device=device) if biased else None,
        )

    def write(self, packed: Packed, experts: slice, weight: Fp4Tensor, bias: torch.Tensor | None) -> None:
        global_scales = weight.global_scale.cpu()
        if self.geometry.format == NVFP4:
            codes, scales, shifts = _encode_nvfp4(weight, global_scales)
        else:
            codes = weight.codes
            scales, shifts = self._encode_mxfp4(packed, weight, global_scales)
        self._global_scales[experts], self._shifts[experts] = global_scales, shifts
        packed.factors[experts] = _shifted(global_scales, shifts)

        count, records = len(codes), packed.weights[experts]
        words = _place_bits(self._to_rows(codes, self._steps * STEP_COLUMNS // 2))
        words = words.view(count, self._groups, 2, 2, 8, self._steps, 4, 2)  # tile, half, g, step, t, word
        records[..., :CODE_WORDS].unflatten(-1, (2, 8, 4, 2, 2)).copy_(words.permute(0, 1, 5, 2, 4, 6, 3, 7))
        scales = self._to_rows(scales, self._steps * STEP_COLUMNS // self.geometry.format.block)
        scales = scales.view(count, self._groups, 4, 8, self._steps, -1)  # tile and half, g, step, block
        _scale_bytes(records).copy_(scales.permute(0, 1, 4, 3, 5, 2))
        if packed.bias is not None and bias is not None:
            packed.bias[experts] = self._to_rows(bias[..., None], 1)[..., 0]

    def read(self, packed: Packed, experts: slice) -> tuple[Fp4Tensor, torch.Tensor | None]:
        spec, columns, records = self.geometry.format, self.geometry.columns, packed.weights[experts]
        words = records[..., :CODE_WORDS].unflatten(-1, (2, 8, 4, 2, 2)).permute(0, 1, 3, 6, 4, 2, 5, 7)
        codes = _gather_bits(words.reshape(len(records), self._groups * GROUP_ROWS, -1))
        scales = _scale_bytes(records).permute(0, 1, 5, 3, 2, 4).reshape(len(records), self._groups * GROUP_ROWS, -1)
        scales = self._from_rows(scales, columns // spec.block)
        shifts = self._shifts[experts].to(records.device)[..., None, None]
        if spec == NVFP4:
            scales = _scale_tables(records.device)[1][(scales - 8 * (_NVFP4_SHIFT - shifts)).clamp_(min=0)]
        elif not self.full_range:
            scales = _e5m3_to_e8m0(scales, shifts)
        global_scales = self._global_scales[experts].to(records.device, copy=True)
        weight = Fp4Tensor(self._from_rows(codes, columns // 2), scales.view(spec.scale_dtype), global_scales)
        return weight, None if packed.bias is None else self._from_rows(packed.bias[experts, :, None], 1)[..., 0]

    def _encode_mxfp4(
        self, packed: Packed, weight: Fp4Tensor, global_scales: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        exponents = weight.scales.view(torch.uint8)
        live = _live_blocks(weight.codes, MXFP4.block)
        top = torch.where(live, exponents, 0).amax((-2, -1)).int()
        bottom = torch.where(live, exponents, 255).amin((-2, -1)).int()
        top = torch.where(top < bottom, 127, top)  # a matrix of zeros
        shifts = top.cpu() - 128
        exact = bool(_is_exact(global_scales, shifts).all())
        if not self.full_range and not (exact and bool((top - bottom <= MXFP4_SPAN).all())):
            self._to_full_range(packed)
        if self.full_range:
            return exponents, torch.zeros_like(shifts)
        below_top = (top[..., None, None] - exponents).clamp_(0, MXFP4_SPAN)
        return ((_TOP_EXPONENT - below_top) << 3).to(torch.uint8), shifts

    def _to_full_range(self, packed: Packed) -> None:
        """Turn the scales that are already stored back into E8M0."""
        for records, shifts in zip(packed.weights, self._shifts.to(packed.weights.device), strict=True):
            scales = _scale_bytes(records)
            scales.copy_(_e5m3_to_e8m0(scales, shifts.repeat(4 // len(shifts))))
        self._shifts.zero_()
        packed.factors.copy_(self._global_scales)
        self.full_range = True

    def _to_rows(self, matrices: torch.Tensor, width: int) -> torch.Tensor:
        """[n, matrices, N, any] to [n, stored rows, width]."""
        rows = self.geometry.rows
        if padded(rows) != rows or width != matrices.shape[-1]:
            matrices = functional.pad(matrices, (0, width - matrices.shape[-1], 0, padded(rows) - rows))
        return matrices.flatten(1, 2).index_select(1, _row_order(self.geometry, matrices.device)[0])

    def _from_rows(self, stored: torch.Tensor, width: int) -> torch.Tensor:
        matrices = stored.index_select(1, _row_order(self.geometry, stored.device)[1])
        return matrices.unflatten(1, (self.geometry.matrices, -1))[:, :, : self.geometry.rows, :width]


@lru_cache(maxsize=16)
def _row_order(geometry: Geometry, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each stored row, its row in the padded matrices laid end to end; and the inverse."""
    rows = torch.arange(geometry.matrices * padded(geometry.rows), device=device).view(geometry.matrices, -1)
    if geometry.feeds_gemm:
        rows = rows.view(geometry.matrices, -1, 4, 8, 2).transpose(2, 3)
    if geometry.gated:
        order = rows.reshape(2, -1, 8, 2).permute(1, 3, 0, 2).flatten()
    else:
        order = rows.reshape(-1, 8, 4).transpose(1, 2).flatten()
    return order, order.argsort()


def _scale_bytes(records: torch.Tensor) -> torch.Tensor:
    """A view [..., g, block, tile and half]."""
    return records.view(torch.uint8)[..., 4 * CODE_WORDS :].unflatten(-1, (8, -1, 4))


def _shifted(values: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    return (values.double() * torch.exp2(shifts.double())).float()


def _e5m3_to_e8m0(scales: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    return ((scales.int() >> 3) + (shifts + 128 - _TOP_EXPONENT)).clamp_(0, 254).to(torch.uint8)


def _live_blocks(codes: torch.Tensor, block: int) -> torch.Tensor:
    """Which blocks hold a code other than zero."""
    return (codes & 0x77).unflatten(-1, (-1, block // 2)).amax(-1) != 0


def _is_exact(values: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    return _shifted(_shifted(values, shifts), -shifts) == values


def _encode_nvfp4(weight: Fp4Tensor, global_scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, the E5M3 scales, and the power of two that moves into each matrix's factor."""
    e4m3 = weight.scales.view(torch.uint8)
    blocks = weight.codes.unflatten(-1, (-1, NVFP4.block // 2)) ^ ((e4m3 >> 7) * 0x88)[..., None]
    codes = blocks.mul_((e4m3 & 0x7F != 0)[..., None]).flatten(-2)
    scales = _scale_tables(e4m3.device)[0][e4m3.int()]
    top = torch.where(_live_blocks(codes, NVFP4.block), scales, 0).amax((-2, -1)).int().cpu() >> 3
    lift = torch.where(top > 0, _TOP_EXPONENT - top, 0)
    lift *= _is_exact(global_scales, _NVFP4_SHIFT - lift)
    lifted = scales + 8 * lift.to(scales.device, torch.int16)[..., None, None]
    return codes, lifted.clamp_(max=8 * _TOP_EXPONENT + 7).to(torch.uint8), _NVFP4_SHIFT - lift


@lru_cache(maxsize=16)
def _scale_tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 bytes to E5M3 bytes, which are the top of a float16 after its sign; and back."""
    e4m3 = torch.arange(127, dtype=torch.uint8, device="cpu")
    e5m3 = (e4m3.view(torch.float8_e4m3fn).half() * 2**_NVFP4_SHIFT).view(torch.int16) >> 7
    back = torch.zeros(256, dtype=torch.uint8, device="cpu").index_put_((e5m3.long(),), e4m3)
    return functional.pad(e5m3.to(torch.uint8), (0, 1)).repeat(2).to(device), back.to(device)


@lru_cache(maxsize=16)
def _bit_tables(device: torch.device) -> torch.Tensor:
    """[pair, byte]: the bits that a byte of two codes sets in its word."""
    byte = torch.arange(256, dtype=torch.int32, device=device)
    halves = byte & 15 | (byte >> 4) << 16
    places = _MAGNITUDE_AND_SIGN_BITS
    return torch.stack([(halves & 0x70007) << bit | (halves >> 3 & 0x10001) << sign for bit, sign in places])


def _place_bits(codes: torch.Tensor) -> torch.Tensor:
    """Bytes [..., K/2] to words [..., K/8]."""
    words = torch.zeros(codes.numel() // 4, dtype=torch.int32, device=codes.device)
    for table, pair in zip(_bit_tables(codes.device), codes.reshape(-1, 4).unbind(1), strict=True):
        words |= table.index_select(0, pair.int())
    return words.view(*codes.shape[:-1], -1)


def _gather_bits(words: torch.Tensor) -> torch.Tensor:
    codes = words.new_empty(*words.shape, 4, dtype=torch.uint8)
    for pair, (bit, sign) in enumerate(_MAGNITUDE_AND_SIGN_BITS):
        halves = words >> bit & 0x70007 | (words >> sign & 0x10001) << 3
        codes[..., pair] = halves & 0x0F | halves >> 12 & 0xF0
    return codes.flatten(-2)
