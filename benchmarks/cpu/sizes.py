"""KL against size, for exports of Granite and for llama.cpp's own. Each is compared with its engine's bf16 model."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

import nibblemoe as nm
from benchmarks.cpu import llama
from benchmarks.cpu.harness import print_heading, print_row
from benchmarks.cpu.quality import prose
from nibblemoe.measure.quality import predict, score

_KINDS = "Q4_K_M", "MXFP4_MOE"


class Point(NamedTuple):
    engine: str
    name: str
    megabytes: float
    kl: float


def _ours(checkpoints: Sequence[Path], windows: Sequence[torch.Tensor]) -> Iterator[Point]:
    baseline = list(predict(AutoModelForCausalLM.from_pretrained(llama.GRANITE, dtype=torch.bfloat16), windows))
    for folder in checkpoints:
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        quality = score(windows, predict(nm.load_model(folder), windows), baseline)
        yield Point("nibblemoe", folder.name, size / 1e6, quality.kl_divergence)


def _theirs(windows: Sequence[torch.Tensor]) -> Iterator[Point]:
    baseline = list(llama.logits(source := llama.built("bf16"), windows))
    for kind in _KINDS:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.gguf")
            subprocess.run([llama.PROGRAMS / "llama-quantize", source, file, kind], capture_output=True, check=True)
            quality = score(windows, llama.logits(file, windows), baseline)
            yield Point("llama.cpp", kind, file.stat().st_size / 1e6, quality.kl_divergence)


def _plot(points: Sequence[Point], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    panel = figure.subplots()
    for engine, colour in ("nibblemoe", "#1a73e8"), ("llama.cpp", "#9aa0a6"):
        own = [point for point in points if point.engine == engine]
        panel.scatter([each.megabytes for each in own], [each.kl for each in own], color=colour, label=engine)
        for each in own:
            panel.annotate(each.name, (each.megabytes, each.kl), (6, -3), textcoords="offset points", fontsize=8)
    panel.margins(x=0.3)
    panel.set(xlabel="size, MB", ylabel="KL from the bf16 model, on prose", title="Granite 3.1 1B", ylim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="lower left")
    figure.savefig(path, dpi=120)


def run(checkpoints: Sequence[Path], plot: Path | None) -> list[str]:
    points = [*_ours(checkpoints, windows := prose()), *_theirs(windows)]
    print_heading("Engine", "Weights", "MB", "KL")
    for engine, name, megabytes, kl in points:
        print_row(engine, name, f"{megabytes:.0f}", f"{kl:.4f}")
    if plot:
        _plot(points, plot)
    return []
