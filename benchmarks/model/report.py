"""The tables and the plot, from a run: {"machine": ..., "results": {model: {contender: {work: figures}}}}."""

from pathlib import Path

from benchmarks.model.peers import PEERS
from benchmarks.model.work import HEADLINE


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _best(contenders: dict, engine: str, work: str) -> float | None:
    """Of an engine's settings."""
    own = [works for name, works in contenders.items() if name in PEERS and PEERS[name][0] == engine]
    return max((works[work]["tokens_a_second"] for works in own if work in works), default=None)


def markdown(run: dict) -> str:
    steps, loads = [], []
    for model, contenders in run["results"].items():
        for name, works in contenders.items():
            for work, got in works.items():
                if work == "load":
                    figures = got["gigabytes_a_second"], got["first_token_s"], got["memory"]
                    loads.append([model, name, *(f"{each:.2f}" for each in figures)])
                    continue
                speed, rival = got["tokens_a_second"], _best(contenders, "vLLM", work)
                row = [model, name, work, f"{speed:.0f}", f"{got['whole_call']:.0f}", f"{got['prefill_ms']:.1f}"]
                if "floor" in got:
                    row += [
                        f"{speed / got['floor']:.0%}",
                        f"{got['memory']:.3f}",
                        f"{speed / rival:.2f}" if rival else "",
                    ]
                steps.append((row + [""] * 3)[:9])
    header = ["Model", "Contender", "Work", "Tokens/s", "With the prompt", "First token (ms)", "Of the floor", "Memory"]
    tables = (
        _table([*header, "Over vLLM"], steps),
        _table(["Model", "Contender", "Load (GB/s)", "Then to the first token (s)", "Memory"], loads),
    )
    return "\n\n".join([run["machine"], *tables])


def plot(run: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    (model, contenders), work = next(iter(run["results"].items())), str(HEADLINE)
    bars = {engine: _best(contenders, engine, work) for engine, _ in reversed(PEERS.values())}
    bars = {engine: speed for engine, speed in bars.items() if speed}
    colours = ["#9aa0a6"] * len(bars)
    bars |= {name: works[work]["tokens_a_second"] for name, works in contenders.items() if name not in PEERS}
    figure = Figure(figsize=(8, 1.1 + 0.4 * len(bars)), layout="constrained")
    panel = figure.subplots()
    drawn = panel.barh(list(bars), list(bars.values()), color=colours + ["#1a73e8"] * (len(bars) - len(colours)))
    panel.bar_label(drawn, fmt="%.0f", padding=3)
    panel.set(xlabel="tokens a second", title=f"{model}, {work}, on {run['machine'].split(',')[0]}")
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
