"""Writes findings between the markers of docs/performance.md, and draws its chart."""

import re
from statistics import median

import matplotlib.pyplot as plt

from compare import ROOT, Findings, Row, spread

PAGE = ROOT / "docs/performance.md"
LONGEST_BAR = 12


def markdown(table: list[list[str]]) -> str:
    heading, *rows = (f"| {' | '.join(cells)} |\n" for cells in table)
    return heading + "|---" * len(table[0]) + "|\n" + "".join(rows)


def missed_targets(findings: Findings) -> list[str]:
    return [
        f"{row.title}: {median(row.ratios):.2f} misses the target of {row.target:g}"
        for row in findings.rows
        if row.target is not None and median(row.ratios) < row.target
    ]


def tables_of(parts: list[Findings]) -> dict[str, str]:
    tables = {"comparison": [["Work", "ddpctl", "Best peer", "Times better", "Share of the limit"]]}
    for part in parts:
        for row in part.rows:
            gain = spread(row.ratios, ".2f" if median(row.ratios) < 10 else ".0f")
            tables["comparison"].append([row.title, row.ours, row.peer, gain, row.share_of_limit])
        for name, (heading, *rows) in part.tables.items():
            tables.setdefault(name, [heading]).extend(rows)
    return {name: markdown(table) for name, table in tables.items()}


def draw(rows: list[Row]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ddpctl", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(rows) + 0.8), layout="constrained")
    for place, row in enumerate(rows):
        middle, low, high = median(row.ratios), min(row.ratios), max(row.ratios)
        axes.barh(place, middle, 0.6, color="#2f6fde", xerr=[[middle - low], [high - middle]])
        axes.text(high + 0.08, place, f"{middle:.2f}", va="center")
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_xlabel("Times the best peer: median and range.")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def write(parts: list[Findings]) -> None:
    tables = tables_of(parts)
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.S)
    PAGE.write_text(
        marked.sub(lambda match: f"{match[1]}{tables[match[2]]}\n{match[3]}", PAGE.read_text())
    )
    draw([row for part in parts for row in part.rows if max(row.ratios) < LONGEST_BAR])
