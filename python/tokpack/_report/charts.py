"""The page's charts, as SVG images inside it."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._util.arrays import Int64Array

COLOURS = ("#2f6fb3", "#e08a1e", "#3d9970", "#9467bd", "#c8483f", "#2aa5b8", "#8c6d4a", "#8a94a0")
BINS = 48
SHARE_TICKS = (0, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1)


def _axes(title: str, x_label: str) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    axes = Figure(figsize=(5, 3), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _images(*charts: Any) -> str:
    def image(axes: Any) -> str:
        out = io.BytesIO()
        axes.figure.savefig(out, format="svg", metadata={"Date": None})
        content = base64.b64encode(out.getvalue()).decode()
        return f'<img alt="{axes.get_title("left")}" src="data:image/svg+xml;base64,{content}">'

    return f'<div class="charts">{"".join(map(image, charts))}</div>'


def lengths(values: Int64Array) -> str:
    """Draws how documents and tokens are spread over the lengths, unless there is only one length."""
    distinct, counts = np.unique(values.clip(1), return_counts=True)
    if len(distinct) == 1:
        return ""
    edges = np.unique(np.geomspace(distinct[0], distinct[-1] + 1, BINS).round())
    charts = []
    for title, weights, colour in [
        ("Share of documents", counts, COLOURS[0]),
        ("Share of tokens", counts * distinct, COLOURS[1]),
    ]:
        axes = _axes(title, "tokens in the document")
        charts.append(axes)
        axes.hist(distinct, edges, weights=weights / weights.sum(), color=colour)
        axes.set_xscale("log" if edges[-1] > 50 * edges[0] else "linear")
        axes.xaxis.set_major_formatter("{x:,.0f}")
    return _images(*charts)


def packing(results: list[dict[str, Any]]) -> str:
    """Draws each strategy's padding and loss, where there is any."""
    shares = {"Padding": "padding_share", "Tokens lost": "lost_share"}
    wanted = {title: name for title, name in shares.items() if any(result[name] for result in results)}
    return _images(*(_bars_by_strategy(title, name, results) for title, name in wanted.items()))


def _bars_by_strategy(title: str, name: str, results: list[dict[str, Any]]) -> Any:
    axes = _axes(f"{title}, on a log scale", "seq_len")
    strategies = list(dict.fromkeys(result["strategy"] for result in results))
    for at, strategy in enumerate(strategies):
        own = [result for result in results if result["strategy"] == strategy]
        positions = np.arange(len(own)) + (at - (len(strategies) - 1) / 2) * 0.2
        axes.bar(positions, [result[name] for result in own], 0.19, label=strategy, color=COLOURS[at])
    axes.set_xticks(range(len(own)), [f"{result['seq_len']:,}" for result in own])
    # One strategy often pads a thousand times as much as another. Below the lowest tick the scale is linear, to show 0.
    axes.set_yscale("symlog", linthresh=SHARE_TICKS[1], linscale=0.5)
    axes.set_yticks(SHARE_TICKS, [f"{100 * share:g}%" for share in SHARE_TICKS])
    axes.set_ylim(0, 1)
    axes.grid(axis="y", color="#e6eaf0")
    axes.set_axisbelow(True)
    axes.figure.legend(frameon=False, ncols=len(strategies), loc="outside lower center", fontsize=9, columnspacing=1)
    return axes


def mix_and_passes(borders: Sequence[int], shares: Sequence[Any], steps: Sequence[int], passes: Sequence[Any]) -> str:
    """Draws each source's shares between the stages' `borders`, and its passes at each of `steps`."""
    mix = _axes("Share of tokens", "step")
    mix.stackplot(borders, *(np.append(values, values[-1]) for values in shares), colors=COLOURS, step="post")
    mix.set_ylim(0, 1)

    used = _axes("Passes over each source", "step")
    for values, colour in zip(passes, COLOURS, strict=False):
        used.plot(steps, values, color=colour)
    used.set_ylim(bottom=0)
    used.yaxis.set_major_formatter("{x:,g}")

    for axes in mix, used:
        axes.set_xlim(0, steps[-1])
        axes.locator_params("x", nbins=4, integer=True)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        for step in borders[1:-1]:
            axes.axvline(step, color="#1c2430", linewidth=0.7, linestyle=":")
    return _images(mix, used)
