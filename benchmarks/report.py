"""Results as a Markdown table, JSON and a chart."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.harness import Result

HEADER = (
    "| Case | Contender | Median | Range | First row's lead | Warm-up | Peak memory | Notes |\n"
    "|---|---|--:|--:|--:|--:|--:|---|"
)


Rows = Iterator[Sequence[object]]  # a table; its first row is the header


def print_table(rows: Rows) -> None:
    """Each row as soon as it is made."""
    print()
    for number, row in enumerate(rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if number == 0:
            print("|---" * len(row) + "|")


def machine_line(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    rates = ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in machine["matmul_flops"].items())
    return (
        f"{machine['hardware']}; {versions}.\n{machine['dtype']} matmul, GFLOP/s: {rates}. "
        f"Memory: {machine['bandwidth'] / 1e9:,.0f} GB/s.\n"
    )


def table_rows(results: list[Result], machine: dict[str, Any]) -> str:
    lines = []
    for _, group in groupby(results, key=lambda result: result.case):
        rows = list(group)
        for result in rows:
            lead = (rows[0].median / result.median) ** (-1 if result.unit == "s" else 1)
            cells = [
                result.case if result is rows[0] else "",
                result.contender,
                f"{_number(result.median)} {result.unit}",
                f"{_number(min(result.samples))}-{_number(max(result.samples))}",
                "" if result is rows[0] else f"{lead:.2f}x",
                f"{result.warm_up_seconds:.1f} s" if result.warm_up_seconds else "",
                f"{result.peak_bytes / 1e9:.2f} GB" if result.peak_bytes else "",
                result.note.strip("; ") or _share(result, machine),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write_json(results: list[Result], machine: dict[str, Any], path: Path) -> None:
    rows = [asdict(result) | {"median": result.median} for result in results]
    path.write_text(json.dumps({"machine": machine, "results": rows}, indent=1))


def write_chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    cases = [list(group) for _, group in groupby(results, key=lambda result: result.case)]
    figure = Figure(figsize=(8, 0.25 * len(results) + 0.65 * len(cases)), layout="constrained")
    heights = {"height_ratios": [len(rows) for rows in cases]}
    for rows, [axes] in zip(cases, figure.subplots(len(cases), squeeze=False, gridspec_kw=heights)):
        names, medians = [row.contender for row in rows], [row.median for row in rows]
        colours = ["tab:blue" if name.startswith("jax") else "silver" for name in names]
        axes.bar_label(axes.barh(names, medians, color=colours), map(_number, medians), padding=3)
        axes.set_title(f"{rows[0].case} ({rows[0].unit})", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


def _share(result: Result, machine: dict[str, Any]) -> str:
    if result.flops_per_unit:
        share = result.median * result.flops_per_unit / max(machine["matmul_flops"].values())
        return f"{share:.0%} of matmul rate"
    share = result.median * result.bytes_per_unit / machine["bandwidth"]
    return f"{share:.0%} of bandwidth" if share else ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
