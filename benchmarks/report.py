"""Turn a results file into Markdown tables and one plot: python -m benchmarks.report build/benchmark.json"""

import argparse
import math
from pathlib import Path

from benchmarks import results
from benchmarks.suites import SUITES

PLOTTED_SUITES = ("standard", "gpt-oss", "w4a8")
LINES = {  # label, colour and style
    "w4a8": ("nibblemoe w4a8", "#d55e00", "D--"),
    "nibblemoe": ("nibblemoe", "#d55e00", "o-"),
    "humming": ("Humming", "#0072b2", "s-"),
    "triton_kernels": ("triton_kernels", "#009e73", "v-"),
    "bf16": ("bf16 grouped_mm", "#999999", "^-"),
    "marlin": ("Marlin", "#000000", "-"),
}
LEGEND = (
    "Times are in microseconds. A speed-up is the fastest rival's time over the subject's. "
    '"Of bf16" is the subject\'s share of the dense bfloat16 rate, and "error" its worst row against the float32 '
    "reference."
)


def markdown(run: dict) -> str:
    parts = [results.describe(run["machine"]) + ".", LEGEND]
    for name, rows in results.by_suite(run).items():
        heading, *lines = results.table(rows, run["machine"]["teraflops"])
        rule = ["---", *["--:"] * (len(heading) - 1)]
        parts += [
            f"### {SUITES[name].title}",
            f"{rows[0]['subject']} against {', '.join(rows[0]['rivals'])}: {results.summary(rows)}.",
            "\n".join(f"| {' | '.join(line)} |" for line in (heading, rule, *lines)),
        ]
        if slower := [f"{row['shape']} at {row['tokens']}" for row in rows if (results.speed_up(row) or 1) < 1]:
            parts.append(f"Slower than a rival: {', '.join(slower)}.")
        if failures := results.failures(rows):
            parts.append("\n".join(f"- {failure}" for failure in failures))
    return "\n\n".join(parts) + "\n"


def speeds(run: dict) -> dict[str, dict[str, dict[int, float]]]:
    """Shape, contender and token count to Marlin's time over the contender's."""
    shapes: dict[str, dict[str, dict[int, float]]] = {}
    for row in run["rows"]:
        if row["suite"] in PLOTTED_SUITES and (marlin := results.microseconds(row, "marlin")):
            for name in row["contenders"]:
                if time := results.microseconds(row, name):
                    shapes.setdefault(row["shape"], {}).setdefault(name, {})[row["tokens"]] = marlin / time
    return shapes


def plot(run: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    shapes = speeds(run)
    if not shapes:
        raise SystemExit(f"nothing to plot: no row of {', '.join(PLOTTED_SUITES)} has a time for Marlin")
    columns = 2 if len(shapes) == 4 else len(shapes)
    rows = math.ceil(len(shapes) / columns)
    figure = Figure(figsize=(max(8, 4.5 * columns), 0.8 + 3 * rows), layout="constrained")
    panels, handles = figure.subplots(rows, columns, sharey=True, squeeze=False), {}
    for panel, (shape, lines) in zip(panels.flat, shapes.items(), strict=True):
        for name, (label, colour, style) in reversed(LINES.items()):
            if name in lines:
                points = zip(*sorted(lines[name].items()), strict=True)
                (handles[label],) = panel.plot(*points, style, color=colour, markersize=4)
        panel.set(title=shape, xscale="log", xlabel="tokens")
        counts = list(lines["marlin"])
        panel.set_xticks(counts, [str(count) if count % 1024 else f"{count // 1024}K" for count in counts], fontsize=8)
        panel.minorticks_off()
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylim(bottom=0)
    figure.supylabel("speed-up over Marlin", fontsize=10)
    figure.suptitle(f"One whole MoE layer on {run['machine']['card']}")
    labels = [label for label, *_ in LINES.values() if label in handles]
    figure.legend([handles[label] for label in labels], labels, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="written by benchmarks.run")
    parser.add_argument("--markdown", type=Path, help="write the tables here, and not to standard output")
    parser.add_argument("--plot", type=Path, help="a .png or .svg file")
    options = parser.parse_args()
    try:
        run = results.load(options.results)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {options.results}: {error}") from None
    if "machine" not in run:
        raise SystemExit(f"{options.results} holds no measurement")
    if options.markdown:
        options.markdown.write_text(markdown(run))
    else:
        print(markdown(run), end="")
    if options.plot:
        plot(run, options.plot)


if __name__ == "__main__":
    main()
