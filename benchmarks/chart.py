"""Draws the benchmarks' ratios against their targets, as SVG."""

import math
from collections.abc import Sequence

WIDTH, LEFT, RIGHT, TOP, PITCH = 640, 150, 50, 36, 20
HOLDS, MISSED, INK, GRID = "#4477aa", "#cc6633", "#222", "#ddd"


def ratio_chart(rows: Sequence[tuple[str, float, float]]) -> str:
    """A bar for each row's name, ratio and target."""
    largest = max(1.0, *(max(ratio, target) for _, ratio, target in rows))
    step: float = 0.25 * 2 ** max(0, math.ceil(math.log2(largest / 2)))
    ticks = math.ceil(largest / step)
    bottom = TOP + PITCH * len(rows)
    parts = []

    def x_of(ratio: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * ratio / (ticks * step), 1)

    def box(x: float, y: float, width: float, height: float, fill: str) -> None:
        parts.append(f'<rect x="{x:g}" y="{y}" width="{width:g}" height="{height}" fill="{fill}"/>')

    def text(x: float, y: float, words: str, anchor: str = "start") -> None:
        parts.append(f'<text x="{x:g}" y="{y}" text-anchor="{anchor}">{words}</text>')

    box(0, 0, WIDTH, bottom + 44, "white")
    key = [("holds", HOLDS, 12), ("missed", MISSED, 12), ("target", INK, 2)]
    for i, (words, fill, width) in enumerate(key):
        box(LEFT + 80 * i, 12, width, 12, fill)
        text(LEFT + 80 * i + width + 6, 22, words)
    for tick in range(ticks + 1):
        box(x_of(tick * step), TOP, 1, bottom - TOP, GRID)
        text(x_of(tick * step), bottom + 16, f"{tick * step:g}", "middle")
    text(
        x_of(ticks * step / 2), bottom + 34, "time relative to the peer (lower is better)", "middle"
    )
    for i, (name, ratio, target) in enumerate(rows):
        y = TOP + PITCH * i
        text(LEFT - 8, y + 14, name, "end")
        box(LEFT, y + 4, x_of(ratio) - LEFT, 12, HOLDS if ratio <= target else MISSED)
        box(x_of(target) - 1, y + 1, 2, 18, INK)
        text(WIDTH - 8, y + 14, f"{ratio:.2f}", "end")
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 44}"'
        f' font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
