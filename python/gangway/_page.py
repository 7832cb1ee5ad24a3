"""A report as one HTML page, with no script and no other file."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_MOST_BARS = 20
_STYLE = """
:root { color-scheme: light dark; --fallback: #d9730d; --native: #2b7bba; --faint: #8882; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto;
  padding: 0 1rem; }
h1 { overflow-wrap: anywhere; } h2 { margin-top: 2rem; }
code { font: 13px ui-monospace, monospace; overflow-wrap: anywhere; }
td:first-child code { overflow-wrap: break-word; }
table { border-collapse: collapse; width: 100%; margin: .4rem 0 1rem; }
th, td { text-align: left; vertical-align: top; padding: .2rem .5rem; }
tr { border-bottom: 1px solid var(--faint); }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; width: 1%; }
.chart { display: grid; grid-template-columns: fit-content(45%) 1fr auto; gap: .3rem .7rem;
         align-items: center; }
.chart .number { width: auto; }
.bar { display: flex; height: 1.1rem; }
.fallback { background: var(--fallback); } .native { background: var(--native); }
.key { display: inline-block; width: .8rem; height: .8rem; margin: 0 .3rem 0 .6rem; }
summary { cursor: pointer; padding: .2rem 0; } details table { margin-left: 1rem; width: 97%; }
"""


def render(report: dict[str, Any], title: str) -> str:
    totals = (
        f"{report['native_ops']:,} native calls and {report['fallback_ops']:,} fallbacks. "
        f"{_size(report['bytes_shared'])} shared, {_size(report['bytes_copied'])} copied, "
        f"{report['host_syncs']:,} host waits."
    )
    sections = (_mismatches(report), _chart(report["ops"]), _ops(report["ops"]), _copies(report))
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title>\n'
        f"<style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n<p>{totals}</p>\n{''.join(sections)}</body></html>\n"
    )


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _duration(ns: float) -> str:
    if ns < 1e6:
        return f"{ns / 1e3:.1f} µs"
    return f"{ns / 1e6:.1f} ms" if ns < 1e9 else f"{ns / 1e9:.2f} s"


def _time(op: dict[str, Any]) -> int:
    return int(op["steady_fallback_ns"] + op["steady_native_ns"])


def _table(heading: Sequence[str], rows: Iterable[Sequence[str | int]]) -> str:
    """Nothing if there is no row."""
    rows = list(rows)
    if not rows:
        return ""
    kinds = [' class="number"' if isinstance(cell, int) else "" for cell in rows[0]]
    head = "".join(f"<th{kind}>{name}</th>" for kind, name in zip(kinds, heading, strict=True))
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>\n"


def _cell(value: str | int) -> str:
    if isinstance(value, int):
        return f'<td class="number">{value:,}</td>'
    return f"<td><code>{escape(value)}</code></td>"


def _mismatches(report: dict[str, Any]) -> str:
    verified = sum(op["verified_calls"] for op in report["ops"])
    if not verified:
        return ""
    wrong = sum(op["mismatched_calls"] for op in report["ops"])
    rows = [(m["op"], m["signature"], m["message"], m["count"]) for m in report["mismatches"]]
    return (
        f"<h2>Mismatches</h2>\n<p>{wrong:,} of {verified:,} verified calls differ from the "
        f"framework.</p>\n{_table(('op', 'arguments', 'what differs', 'calls'), rows)}"
    )


def _chart(ops: list[dict[str, Any]]) -> str:
    if not any(map(_time, ops)):
        return ""
    ranked = sorted(ops, key=_time, reverse=True)
    if rest := ranked[_MOST_BARS:]:
        parts = ("steady_fallback_ns", "steady_native_ns", "time_share")
        others = {part: sum(op[part] for op in rest) for part in parts}
        ranked = [*ranked[:_MOST_BARS], others | {"name": f"{len(rest)} more"}]
    longest = max(map(_time, ranked))
    bars = ""
    for op in ranked:
        spans = "".join(
            f'<span class="{kind}" '
            f'style="width:{100 * op[f"steady_{kind}_ns"] / longest:.2f}%"></span>'
            for kind in ("fallback", "native")
        )
        bars += (
            f'<code>{escape(op["name"])}</code><div class="bar">{spans}</div>'
            f'<span class="number">{op["time_share"]:.1%} · {_duration(_time(op))}</span>\n'
        )
    return (
        "<h2>Where the time goes</h2>\n<p>Each call counts as the quickest of its signature."
        '<span class="key fallback"></span>fallback<span class="key native"></span>native</p>\n'
        f'<div class="chart">\n{bars}</div>\n'
    )


def _ops(ops: list[dict[str, Any]]) -> str:
    text = "<h2>What to port, from the top</h2>\n" if ops else ""
    for rank, op in enumerate(ops):
        signatures = [(s["signature"], s["count"], s["fallback_count"]) for s in op["signatures"]]
        declines = [(each["reason"], each["count"]) for each in op["declines"]]
        text += (
            f"<details{' open' if rank < 5 and op['fallback_calls'] else ''}><summary>"
            f"<code>{escape(op['name'])}</code>: {op['fallback_calls']:,} of {op['calls']:,} "
            f"calls fell back, {op['time_share']:.1%} of the time</summary>\n"
            f"{_table(('arguments', 'calls', 'fallbacks'), signatures)}"
            f"{_table(('why its kernel declined', 'calls'), declines)}</details>\n"
        )
    return text


def _copies(report: dict[str, Any]) -> str:
    rows = [(c["from"], c["to"], c["reason"], c["count"], c["bytes"]) for c in report["copies"]]
    table = _table(("from", "to", "reason", "count", "bytes"), rows)
    return f"<h2>Copies</h2>\n{table}" if table else ""
