"""Draws the figures that `python -m bench.peers --json FILE` has saved."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.crew import NAMES
from bench.peers import CROWDED, Row
from gangline.cli._benchmark.units import format_size

COLOURS = {"gangline": "#1f6feb", "mpi": "#8c959f", "gloo": "#e3b341"}


def draw(rows: list[Row], machine: str, path: Path) -> None:
    paths = list(dict.fromkeys(row.path for row in rows))
    ranks = sorted({row.ranks for row in rows})
    figure = Figure(figsize=(1 + 5 * len(paths), 1 + 2.6 * len(ranks)), layout="constrained")
    grid = figure.subplots(len(ranks), len(paths), squeeze=False)
    legend = {}
    for row in rows:
        axes = grid[ranks.index(row.ranks), paths.index(row.path)]
        _draw_row(axes, row)
        handles, labels = axes.get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    figure.suptitle(f"All-reduce of float32 from Python, on {machine}", fontweight="bold")
    figure.supylabel("speed relative to the best peer (higher is faster)", fontsize="medium")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _draw_row(axes: Axes, row: Row) -> None:
    best_peer = np.multiply(row.microseconds["gangline"], row.speedups())
    width = 0.8 / len(row.microseconds)
    centres = np.arange(len(row.sizes))
    for index, (library, times) in enumerate(row.microseconds.items()):
        places = centres - 0.4 + width * (index + 0.5)
        bars = axes.bar(
            places, best_peer / times, width, color=COLOURS[library], label=NAMES[library]
        )
        if library == "gangline":
            axes.bar_label(bars, fmt="{:.1f}\N{MULTIPLICATION SIGN}", padding=2)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xticks(centres, map(format_size, row.sizes))
    axes.set_title(row.title)
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=argparse.FileType("rb"))
    parser.add_argument("picture", type=Path, nargs="?", default=Path("docs/images/peers.png"))
    options = parser.parse_args(argv)
    with options.figures:
        try:
            document = json.load(options.figures)
            rows = [Row(**row) for row in document["figures"]]
        except (ValueError, KeyError, TypeError) as error:
            parser.error(f"{options.figures.name} was not saved by bench.peers: {error!r}")
    rows = [row for row in rows if row.ranks < CROWDED and row.speedups()]
    if not rows:
        parser.error(f"no row of fewer than {CROWDED} ranks has both Gangline and a peer")
    draw(rows, document["machine"], options.picture)


if __name__ == "__main__":
    main()
