"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from jaxrl_gpu.report.curves import ACROSS, RETURNS, Curve, Line, curves_of, middle_half

COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #7f7f7f #8c6d31".split()
"""Mostly Okabe and Ito's, which colour-blind readers can tell apart."""

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 440, 250, 56, 10, 18, 38


def style(index: int) -> str:
    """Past the last colour, lines are dashed."""
    turn, colour = divmod(index, len(COLOURS))
    return f'stroke="{COLOURS[colour]}" stroke-dasharray="{f"{8 / turn:g} 3" if turn else "none"}"'


def key(index: int) -> str:
    """A short line of that style, for a legend."""
    line = f'<path d="M0,5H20" stroke-width="3" {style(index)}/>'
    return f'<svg width="26" height="10">{line}</svg>'


def number(value: float) -> str:
    if abs(value) >= 1e15:
        return f"{value:.2g}"
    for least, scale, suffix in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:,.4g}"


def ticks(low: float, high: float) -> np.ndarray:
    """Round numbers that enclose the range."""
    if high - low <= 1e-4 * abs(high):
        low, high = low - (abs(low) or 10) / 10, high + (abs(high) or 10) / 10
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * k for k in (1, 2, 5, 10) if (high - low) / (unit * k) <= 6.001)
    return step * np.arange(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)


def chart(lines: Sequence[Line], metric: str, across: str = "step") -> str:
    """Empty if no line has the metric."""
    if not (curves := curves_of(lines, metric, across, middle_half)):
        return ""
    title = RETURNS.get(metric, metric)
    picture = svg(title, ACROSS[across], curves)
    return f'<figure style="margin:0"><figcaption>{escape(title)}</figcaption>{picture}</figure>'


def svg(title: str, across: str, curves: Sequence[Curve]) -> str:
    end = max(curve.x.max() for curve in curves)
    xs = ticks(0, end)
    ys = ticks(min(curve.y.min() for curve in curves), max(curve.y.max() for curve in curves))
    right, floor = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def at_x(x: np.ndarray) -> np.ndarray:
        return np.interp(x, (0, end or 1), (_LEFT, right))

    def at_y(y: np.ndarray) -> np.ndarray:
        return np.interp(y, ys[[0, -1]], (floor, _TOP))

    def points(x: np.ndarray, y: np.ndarray) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(at_x(x), at_y(y), strict=True))

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'

    parts = [text((_LEFT + right) / 2, _HEIGHT - 4, across)]
    for y, at in zip(ys, at_y(ys), strict=True):
        parts.append(f'<path d="M{_LEFT},{at:.1f}H{right}" stroke="#8884"/>')
        parts.append(text(_LEFT - 6, at + 4, number(y), "end"))
    parts += [text(float(at_x(x)), floor + 16, number(x)) for x in xs[(xs >= 0) & (xs <= end)]]
    for curve in curves:
        x, (low, line, high) = curve.x, curve.y
        colour = COLOURS[curve.index % len(COLOURS)]
        tip = escape(f"{curve.label}: {number(line[-1])}")
        if (low != high).any():
            edge = f"{points(x, low)} {points(x[::-1], high[::-1])}"
            parts.append(f'<polygon class="band" points="{edge}" fill="{colour}" opacity="0.2"/>')
        parts.append(
            f'<g><title>{tip}</title><polyline points="{points(x, line)}" fill="none" '
            f'stroke-width="1.8" stroke-linejoin="round" {style(curve.index)}/>'
            f'<circle cx="{at_x(x[-1]):.1f}" cy="{at_y(line[-1]):.1f}" r="2.5" fill="{colour}"/></g>'
        )
    label = escape(f"{title} by {across}")
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
