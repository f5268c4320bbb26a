"""How a weight matrix is encoded as named tensors, its fields. A record of `SCHEMES` serves every reader and writer."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from nibblemoe.checkpoint import declare
from nibblemoe.checkpoint.errors import listed
from nibblemoe.checkpoint.io.tensors import DTYPES, Entry
from nibblemoe.formats import MXFP4, NVFP4, Format, Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.formats.input_scale import from_exporter
from nibblemoe.formats.rounding import CODE_MAX, E4M3_MAX
from nibblemoe.kernels.layouts.records import MAX_NVFP4_GLOBAL_SCALE

Fields = dict[str, Entry]  # one matrix's tensors, in the files
Tensors = dict[str, torch.Tensor]  # the same, in memory
Shape = tuple[int, ...]
Shapes = dict[str, list[Shape]]

BIAS = "bias"
FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Quantization:
    """What a config declares."""

    method: str | None = None
    refusal: str | None = None  # why its quantised tensors cannot be taken at face value
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that share one FP8 scale


@dataclass(frozen=True)
class Scheme:
    """As it stands, the scheme of unquantised weights. A field that a scheme lacks is named ""."""

    dialect: str
    method: str  # the config's quant_method
    weight: str = "weight"
    scales: str = ""
    global_scale: str = ""
    denominator: str = ""  # of the global scale
    input_scale: str = ""  # optional, and of no use to a weight-only kernel
    unread: tuple[str, ...] = ()  # optional fields that repeat what the others say
    weight_dtypes: tuple[str, ...] = FLOATS
    scale_dtypes: tuple[str, ...] = ()
    divides: bool = False  # the global and input scales are stored as divisors
    blocked: bool = False  # codes are [..., N, K/32, 16], and never transposed
    words: int = 0  # the uint32 words under one scale, where only that tells schemes apart; never transposed

    @cached_property
    def dtypes(self) -> dict[str, tuple[str, ...]]:
        """The fields that every matrix must have, with the dtypes that each may have. The first is written."""
        fields = {self.weight: self.weight_dtypes, self.scales: self.scale_dtypes}
        fields |= dict.fromkeys((self.global_scale, self.denominator), FLOATS[::-1])
        return {field: dtypes for field, dtypes in fields.items() if field}

    @cached_property
    def optional(self) -> tuple[str, ...]:
        """The other fields that a matrix may have, besides a bias."""
        return tuple(field for field in (self.input_scale, *self.unread) if field)

    @property
    def widths(self) -> dict[str, int]:
        """The fields that have the matrix's rows, and how many of its columns each of their own columns holds."""
        return {self.weight: 1}

    def shapes(
        self, rows: int, columns: int, stack: Shape = (), transposed: bool = False, paired: bool = False
    ) -> Shapes:
        """Those that each field may have, after the axes of a `stack` of matrices. The first is written.

        A `paired` matrix is both gate and up.
        """
        order = -1 if transposed else 1
        shapes = {field: [(*stack, *(rows, columns // width)[::order])] for field, width in self.widths.items()}
        return shapes | {BIAS: [(*stack, rows)]}

    def matches(self, dtypes: Mapping[str, str]) -> bool:
        """Whether these are its fields, or so nearly that an error can name the one at fault: some may be missing or
        some unknown, but not both, and a wrong dtype needs two right ones beside it."""
        own = dtypes.keys() & self.dtypes.keys()
        if not own or sum(dtypes[field] in self.dtypes[field] for field in own) < min(2, len(own)):
            return False
        return own == self.dtypes.keys() or dtypes.keys() <= {*own, *self.optional, BIAS}

    def fault(self, tensors: Tensors) -> tuple[str, str] | None:
        """The field and the cause, if a scale is not finite as used. The weights need not be there.

        Of stacks of matrices, it tells only whether there is such a scale.
        """
        return None

    def decode(self, tensors: Tensors) -> Any:
        """The weights in canonical form, which shares the tensors' memory."""
        return tensors[self.weight]

    def factor(self, scale: torch.Tensor) -> torch.Tensor:
        """A stored global or input scale as one that multiplies, and back."""
        return 1 / scale.float() if self.divides else scale.float()

    def input_factor(self, tensors: Tensors) -> torch.Tensor | None:
        """The calibrated scale of the activations, if there is one."""
        return self.factor(tensors[self.input_scale]).squeeze() if self.input_scale in tensors else None

    def __str__(self) -> str:
        return self.dialect


@dataclass(frozen=True)
class Fp4Scheme(Scheme):
    scales: str = "weight_scale"
    weight_dtypes: tuple[str, ...] = ("U8", "I8")
    scale_dtypes: tuple[str, ...] = ("U8", "F8_E8M0")
    format: Format = MXFP4
    maxima: tuple[str, ...] = ()  # the global or input scales that are stored as the largest value that they cover
    declaration: Callable[..., declare.Declaration] | None = None  # from `declare`; None if it is only read

    @property
    def widths(self) -> dict[str, int]:
        codes = self.format.block if self.blocked else 2 * DTYPES[self.weight_dtypes[0]].itemsize
        return {self.weight: codes, self.scales: self.format.block}

    def shapes(
        self, rows: int, columns: int, stack: Shape = (), transposed: bool = False, paired: bool = False
    ) -> Shapes:
        shapes = super().shapes(rows, columns, stack, transposed)
        if self.blocked:
            shapes[self.weight] = [(*shapes[self.weight][0], self.format.block // 2)]
        numbers = [(1,) if self.divides else (), *number_shapes(stack, paired)]
        return shapes | {field: numbers for field in (self.global_scale, self.denominator) if field}

    def fault(self, tensors: Tensors) -> tuple[str, str] | None:
        magnitudes = tensors[self.scales].view(torch.uint8) & self.format.nan_bits
        largest = magnitudes.amax((-2, -1)).cpu()  # bytes order as the magnitudes do, with NaN last
        if largest.max() == self.format.nan_bits:
            *_, row, block = (magnitudes == self.format.nan_bits).nonzero()[0].tolist()
            return self.scales, f"the scale of row {row}, block {block} is NaN, and scales must be finite"
        if not self.global_scale:
            return None
        values, factors = tensors[self.global_scale].flatten().tolist(), self._global_factor(tensors)
        if not all(map(math.isfinite, values)):
            return self.global_scale, f"the global scale is {values[0]}, and scales must be finite"
        for denominator in tensors[self.denominator].flatten().tolist() if self.denominator else ():
            if not 0 < denominator < math.inf:
                return self.denominator, f"is {denominator:g}, and must be positive and finite"
        if not (factors * largest.view(self.format.scale_dtype).float()).isfinite().all():
            use = "divided" if self.divides else "multiplied"
            return self.global_scale, f"the block scales are not finite once {use} by this scale, {values[0]:g}"
        if abs(factor := max(factors.flatten().tolist(), key=abs)) > MAX_NVFP4_GLOBAL_SCALE:
            return self.global_scale, f"multiplies by {factor:g}, over the limit of {MAX_NVFP4_GLOBAL_SCALE:g}"
        return None

    def decode(self, tensors: Tensors) -> Fp4Tensor:
        codes, scales = tensors[self.weight].view(torch.uint8), tensors[self.scales].view(self.format.scale_dtype)
        factor = self._global_factor(tensors) if self.global_scale else None
        return Fp4Tensor(codes.flatten(-2) if self.blocked else codes, scales, factor)

    def input_factor(self, tensors: Tensors) -> torch.Tensor | None:
        if self.format is not NVFP4 or (factor := super().input_factor(tensors)) is None:
            return None
        return from_exporter(factor / self._unit(self.input_scale))

    def encode(self, weight: Fp4Tensor) -> Tensors:
        """A scheme without a global scale leaves it out, so there it must be 1."""
        codes = weight.codes.unflatten(-1, (-1, self.format.block // 2)) if self.blocked else weight.codes
        tensors = {self.weight: codes, self.scales: weight.scales}
        if self.global_scale:
            scale = weight.global_scale * self._unit(self.global_scale)
            tensors[self.global_scale] = self.factor(scale[None] if self.divides else scale)
        if self.denominator:
            tensors[self.denominator] = torch.ones_like(weight.global_scale)
        return {field: tensor.view(DTYPES[self.dtypes[field][0]]) for field, tensor in tensors.items()}

    def config_entry(self, calibrated: bool = False) -> declare.Json:
        """A module's entry in ModelOpt's `quantized_layers`. A `calibrated` one has its input scales."""
        weights_only = "" if calibrated and self.format is NVFP4 else "W4A16_"
        return {"quant_algo": weights_only + self.format.name.upper(), "group_size": self.format.block}

    def declare(self, quantized: Mapping[str, declare.Json], kept: Collection[str]) -> declare.Declaration:
        assert self.declaration is not None
        return self.declaration(self.format, quantized, kept)

    def _unit(self, field: str) -> float:
        return CODE_MAX * E4M3_MAX if field in self.maxima else 1

    def _global_factor(self, tensors: Tensors) -> torch.Tensor:
        factor = self.factor(tensors[self.global_scale]) / self._unit(self.global_scale)
        return factor / tensors[self.denominator].float() if self.denominator else factor

    def __str__(self) -> str:
        return f"{self.dialect} {self.format.name.upper()}"


@dataclass(frozen=True)
class Fp8Scheme(Scheme):
    """One scale for the matrix, for each row, or for each block. It multiplies, whatever its name."""

    input_scale: str = "input_scale"
    weight_dtypes: tuple[str, ...] = ("F8_E4M3",)
    scale_dtypes: tuple[str, ...] = ("F32", "BF16", "F16", "F8_E8M0", "U8")
    blocks: tuple[tuple[int, int], ...] = ()  # that a scale may cover, where 0 is all the rows or all the columns

    def with_blocks(self, fields: Fields, settings: Quantization) -> Fp8Scheme:
        """A ragged last block hides its size, so that comes from the config and is not worked out from the shapes."""
        mxfp8 = [(1, 32)] if self.scales in fields and fields[self.scales].dtype not in FLOATS else []
        return replace(self, blocks=(*(settings.blocks or [(128, 128)]), (0, 0), (1, 0), *mxfp8))

    def matches(self, dtypes: Mapping[str, str]) -> bool:
        """Any kind of FP8, so that one that is not read is refused by name."""
        return super().matches(dtypes) if self.words else dtypes.get(self.weight, "").startswith("F8")

    @property
    def widths(self) -> dict[str, int]:
        return {self.weight: DTYPES[self.weight_dtypes[0]].itemsize}

    def shapes(
        self, rows: int, columns: int, stack: Shape = (), transposed: bool = False, paired: bool = False
    ) -> Shapes:
        grids = self._block_by_shape(rows, columns)
        scales = [(*stack, *grid[:: -1 if transposed else 1]) for grid in grids if len(grid) < 4 or not transposed]
        scales += [(), (1,)]  # one for the whole stack
        return super().shapes(rows, columns, stack, transposed) | {self.scales: scales}

    def fault(self, tensors: Tensors) -> tuple[str, str] | None:
        finite = self._factors(tensors).isfinite().all()
        return None if finite else (self.scales, "holds NaN or inf, and scales must be finite")

    def decode(self, tensors: Tensors) -> Fp8Matrix:
        codes, scales = tensors[self.weight].view(torch.float8_e4m3fn), self._factors(tensors)
        block = self._block_by_shape(*codes.shape)[scales.shape]
        return Fp8Matrix(codes, scales.reshape(math.ceil(len(codes) / block[0]), -1), block)

    def _factors(self, tensors: Tensors) -> torch.Tensor:
        scales = tensors[self.scales]
        return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()

    def _block_by_shape(self, rows: int, columns: int) -> dict[Shape, tuple[int, int]]:
        found: dict[Shape, tuple[int, int]] = {}
        for height, width in self.blocks:
            block = height or rows, width or columns
            down, across = math.ceil(rows / block[0]), math.ceil(columns / block[1])
            flat = [(), (1,)] if block == (rows, columns) else [(rows,)] if block == (1, columns) else []
            for shape in (down, across), (down, 1, across, 1), *flat:
                found.setdefault(shape, block)
        return found


def number_shapes(stack: Shape, paired: bool) -> list[Shape]:
    """Those of a field that is one number: for a whole stack, for each matrix, or for each of its gate and up."""
    return [(), (1,), stack, (*stack, 1), *([(*stack, 2)] if paired else [])]


def _like(scheme: Fp4Scheme, dialect: str, method: str, **changes: Any) -> Fp4Scheme:
    """Another exporter's use of a scheme, which is only read."""
    return replace(scheme, dialect=dialect, method=method, declaration=None, **changes)


MODELOPT, MLX = "modelopt", "mlx"
_nvfp4 = partial(replace, format=NVFP4, scale_dtypes=("F8_E4M3",))
MODELOPT_MXFP4 = Fp4Scheme("ModelOpt", MODELOPT, input_scale="input_scale", declaration=declare.modelopt)
MODELOPT_NVFP4 = _nvfp4(MODELOPT_MXFP4, global_scale="weight_scale_2")
CT_MXFP4 = Fp4Scheme(
    "compressed-tensors", "compressed-tensors", "weight_packed", declaration=declare.compressed_tensors
)
CT_NVFP4 = _nvfp4(CT_MXFP4, global_scale="weight_global_scale", input_scale="input_global_scale", divides=True)
FP8 = Fp8Scheme("FP8", "fp8", scales="weight_scale")
UNQUANTIZED = Scheme("unquantised", "")
_INKLING = _like(MODELOPT_NVFP4, "Inkling", MODELOPT, unread=("original_shape",))
_MLX_FIELDS: dict[str, Any] = {"scales": "scales", "weight_dtypes": ("U32",), "scale_dtypes": ("U8",)}
_MLX_NVFP4 = Fp4Scheme("MLX", MLX, **_MLX_FIELDS, words=2, format=NVFP4)
SCHEMES = [
    MODELOPT_NVFP4,
    MODELOPT_MXFP4,
    CT_NVFP4,
    CT_MXFP4,
    Fp4Scheme("gpt-oss", "mxfp4", "blocks", "scales", blocked=True, declaration=declare.gpt_oss),
    Fp4Scheme("DeepSeek-V4", "fp8", scales="scale"),
    Fp4Scheme("DeepSeek-V4", "fp8", scales="scale_inv"),  # as transformers saves it, fused
    Fp4Scheme("Ling", "fp8", scales="weight_scale_inv"),
    _like(MODELOPT_MXFP4, "Quark", "quark"),
    _like(MODELOPT_NVFP4, "Quark", "quark", input_scale="input_scale_2"),
    _like(CT_MXFP4, "AutoRound", "auto-round"),
    _like(CT_NVFP4, "AutoRound", "auto-round"),
    _like(CT_NVFP4, "Mistral", "compressed-tensors", scales="qscale_weight"),
    _like(MODELOPT_MXFP4, "GGUF", "gguf"),
    _like(MODELOPT_NVFP4, "GGUF", "gguf"),
    replace(_INKLING, scales="scale", global_scale="scale2", input_scale="input_amax", maxima=("input_amax",)),
    replace(_INKLING, dialect="Inkling-2", global_scale="weight_amax", denominator="weight_outer_scale_denominator"),
    Fp4Scheme("MLX", MLX, **_MLX_FIELDS, words=4),
    _MLX_NVFP4,
    replace(_MLX_NVFP4, global_scale="global_scale", maxima=("global_scale",)),
    Fp8Scheme("MLX", MLX, **_MLX_FIELDS, words=8),
    FP8,
    replace(FP8, method="fbgemm-fp8"),
    replace(FP8, scales="weight_scale_inv", method="mxfp8"),
    replace(FP8, scales="weight_scale_inv", input_scale="activation_scale"),
    replace(FP8, scales="scale"),
    replace(FP8, scales="scale_inv", input_scale="activation_scale"),  # transformers' fused experts
    replace(FP8, scales="qscale_weight", input_scale="qscale_act"),  # Mistral's
    UNQUANTIZED,
]
WRITABLE = [scheme for scheme in SCHEMES if isinstance(scheme, Fp4Scheme) and scheme.declaration]
DIALECTS = list(dict.fromkeys(scheme.method for scheme in WRITABLE if not scheme.blocked))  # that suit any family


def identify(matrices: Collection[Fields], settings: Quantization) -> Scheme:
    """The scheme of most of `matrices`, so that the blame for a fault falls on the odd one out."""
    if affine := next((fields["biases"] for fields in matrices if fields.keys() >= {"scales", "biases"}), None):
        raise affine.error("these are MLX's affine integers; of its modes, mxfp4, nvfp4 and mxfp8 are read")
    votes, first = Counter[Scheme](), next(iter(matrices))
    forms = Counter(frozenset((field, each.dtype, each.shape) for field, each in fields.items()) for fields in matrices)
    anywhere = {field for form in forms for field, _, _ in form}
    for form, count in forms.items():
        if scheme := _best_match(form, anywhere, settings.method):
            votes[scheme] += count
    if not votes:
        found = listed(f"{field} {entry.dtype}" for field, entry in first.items())
        known = ", ".join(dict.fromkeys(scheme.dialect for scheme in SCHEMES))
        raise next(iter(first.values())).error(
            settings.refusal or f"this matrix's tensors ({found}) match no encoding that is read ({known})"
        )
    scheme = votes.most_common(1)[0][0]
    return scheme.with_blocks(first, settings) if isinstance(scheme, Fp8Scheme) else scheme


def _best_match(form: Collection[tuple[str, str, Shape]], anywhere: set[str], method: str | None) -> Scheme | None:
    """The one that explains the most fields, and then lacks the fewest. Between equals, the config's word decides.

    Optional fields count if they are `anywhere` in the layer, so that its matrices agree.
    """
    dtypes, widths = {field: dtype for field, dtype, _ in form}, {field: sum(shape[-1:]) for field, _, shape in form}

    def merit(scheme: Scheme) -> tuple[int, ...]:
        needed, optional = len(dtypes.keys() & scheme.dtypes), len(anywhere.intersection(scheme.optional))
        fits = widths.get(scheme.weight) == scheme.words * widths.get(scheme.scales, 0)
        return needed, -len(scheme.dtypes), optional, fits, scheme.method == method

    return max((scheme for scheme in SCHEMES if scheme.matches(dtypes)), key=merit, default=None)


def scheme_to_write(dialect: str, format: Format, own: str | None = None) -> Fp4Scheme:
    """`own` is the method of a layout of the family's own, which ModelOpt writes where that has the format."""
    methods = [own, dialect] if dialect == MODELOPT else [dialect]
    return next(each for method in methods for each in WRITABLE if (each.method, each.format) == (method, format))
