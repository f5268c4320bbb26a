"""What `nibblemoe bench` found, as text, as JSON and as a plot."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nibblemoe.measure.layer import Measurement
from nibblemoe.measure.shapes import Shape
from nibblemoe.measure.timing import Ceilings

_COLUMNS = "{:>7} {:>11} {:>8} {:>8} {:>11} {:>9} {:>9}"


@dataclass(frozen=True)
class Outcome:
    layer: str
    shape: Shape
    device: str
    device_name: str
    dtype: str
    precision: str
    batch_invariant: bool
    routing: str
    ceilings: Ceilings
    tolerance: float
    versions: dict[str, str]
    rows: list[Measurement] = field(default_factory=list)

    @property
    def wrong(self) -> list[Measurement]:
        return [row for row in self.rows if row.error > self.tolerance]


def heading(outcome: Outcome) -> str:
    ceilings = outcome.ceilings
    settings = [outcome.precision, outcome.dtype, f"{outcome.routing} routing"]
    return "\n".join(
        [
            f"Layer    {outcome.layer}",
            f"Shape    {outcome.shape}",
            f"Run as   {', '.join(settings + ['batch-invariant'] * outcome.batch_invariant)}",
            f"Device   {outcome.device_name}: reads {_figure(ceilings.gigabytes_per_second)} GB/s, "
            f"multiplies at {_figure(ceilings.teraflops)} TFLOPS",
            "",
            _COLUMNS.format("tokens", "time", "GB/s", "TFLOPS", "floor", "of floor", "error"),
        ]
    )


def line(row: Measurement) -> str:
    return _COLUMNS.format(
        row.tokens,
        _duration(row.microseconds),
        _figure(row.gigabytes_per_second),
        _figure(row.teraflops),
        _duration(row.floor_microseconds),
        f"{100 * row.share_of_floor:.1f}%",
        f"{row.error:.1e}",
    )


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else f"{value:.4f}"


def _duration(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 1e4 else f"{microseconds / 1e3:.1f} ms"


def to_json(outcome: Outcome) -> str:
    """An error that is not finite is null, since JSON has no infinity."""
    rows = [asdict(row) | {"error": row.error if math.isfinite(row.error) else None} for row in outcome.rows]
    return json.dumps({"ok": not outcome.wrong, **asdict(outcome), "rows": rows}, indent=2, allow_nan=False)


def check_plot(path: Path) -> None:
    """Find out before the measurement whether its plot can be written."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot takes an image file such as .png, .svg or .pdf, got {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot cannot write {path}: {path.parent} is not a folder")


def plot(outcome: Outcome, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = sorted(outcome.rows, key=lambda row: row.tokens)
    tokens = [row.tokens for row in rows]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    panel = figure.subplots()
    panel.loglog(tokens, [row.microseconds for row in rows], "o-", color="#d55e00", label="nibblemoe")
    panel.loglog(tokens, [row.floor_microseconds for row in rows], ".--", color="#777777", label="floor")
    panel.set_xticks(tokens, [str(count) for count in tokens])
    panel.set_xticks([], minor=True)
    panel.set(xlabel="tokens", ylabel="microseconds a call")
    panel.set_title(f"{outcome.layer}\n{outcome.shape}\n{outcome.device_name}", fontsize=9, parse_math=False)
    panel.grid(alpha=0.25)
    panel.legend(frameon=False)
    figure.savefig(path, dpi=130)
