"""The results file, and the figures that follow from it.

    machine   the card, its measured ceilings, and versions
    rows      those of `suites.plan`, with "floor_us", "flop", "weight_bytes" and "results"

A result has "us", "error" and "repeatable"; or "failure", with whatever was measured before it.
"""

import json
import statistics
from pathlib import Path


def save(run: dict, path: Path) -> None:
    """Replace the file in one step, so that it is whole whenever the process dies."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(run, allow_nan=False) + "\n")
    partial.replace(path)


def load(path: Path) -> dict:
    return json.loads(path.read_text())


def microseconds(row: dict, name: str) -> float | None:
    """The time of a contender whose output was right."""
    result = row["results"].get(name, {})
    return None if "failure" in result else result.get("us")


def speed_up(row: dict) -> float | None:
    subject, rivals = microseconds(row, row["subject"]), [microseconds(row, name) for name in row["rivals"]]
    times = [time for time in rivals if time is not None]
    return min(times) / subject if subject and times else None


def lacks_a_rival(row: dict) -> bool:
    return any(microseconds(row, name) is None for name in row["rivals"])


def by_suite(run: dict) -> dict[str, list[dict]]:
    suites: dict[str, list[dict]] = {}
    for row in run["rows"]:
        suites.setdefault(row["suite"], []).append(row)
    return suites


def summary(rows: list[dict]) -> str:
    """The geometric mean and range of a suite's speed-ups, and how many rows they leave out."""
    values = [value for value in map(speed_up, rows) if value is not None]
    if not values:
        return "no row has a speed-up"
    text = f"geometric mean {statistics.geometric_mean(values):.2f}, worst {min(values):.2f}, best {max(values):.2f}"
    if len(values) < len(rows):
        text += f"; only {len(values)} of {len(rows)} rows have a speed-up"
    if partial := sum(lacks_a_rival(row) for row in rows if speed_up(row) is not None):
        text += f"; {partial} lack a rival (*)"
    return text


def failures(rows: list[dict]) -> list[str]:
    """One line for each contender, shape and cause."""
    counts: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        for name, result in row["results"].items():
            if "failure" in result:
                counts.setdefault((name, row["shape"], result["failure"]), []).append(str(row["tokens"]))
    return [f"{name} on {shape} at {', '.join(at)} tokens: {why}" for (name, shape, why), at in counts.items()]


def table(rows: list[dict], teraflops: float) -> list[list[str]]:
    """A suite as cells of text, the heading first. Times are in microseconds."""
    names, subject = rows[0]["contenders"], rows[0]["subject"]
    rounds_inputs = any("error_from_w4a16" in row["results"].get(subject, {}) for row in rows)
    lines = [["shape", "tokens", "floor", *names, "speed-up", "of bf16", "error", *["from w4a16"] * rounds_inputs]]
    for row in rows:
        value, time, result = speed_up(row), microseconds(row, subject), row["results"].get(subject, {})
        errors = [result.get(key) for key in ("error", *["error_from_w4a16"] * rounds_inputs)]
        lines.append(
            [
                row["shape"],
                str(row["tokens"]),
                _time(row.get("floor_us")),
                *(_cell(row["results"].get(name, {})) for name in names),
                "-" if value is None else f"{value:.2f}" + "*" * lacks_a_rival(row),
                "-" if time is None else f"{row['flop'] / time / 1e6 / teraflops:.0%}",
                *("-" if error is None else f"{error:.4f}" for error in errors),
            ]
        )
    return lines


def _cell(result: dict) -> str:
    if "failure" in result:
        return "wrong" if "us" in result else "failed"
    return _time(result.get("us"))


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}" if us < 100 else f"{us:.0f}"


def describe(machine: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    ceilings = f"{machine['gigabytes_per_second']:.0f} GB/s read, {machine['teraflops']:.0f} dense bf16 TFLOPS"
    return f"{machine['card']}: {ceilings} ({machine['sustained_teraflops']:.0f} sustained); {versions}"
