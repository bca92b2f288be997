"""Draws the figures that `python -m bench.peers --json FILE` has saved."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from bench.peers.calls import CALLS
from bench.peers.report import title
from bench.peers.results import Run, saved
from gangline.cli._benchmark.units import format_size

_EXTREME = 4  # the speed-up, and the slowdown, with the deepest colour


def draw(runs: list[Run], machine: str, path: Path) -> None:
    """Draws a grid of calls and sizes for each run, coloured by Gangline's speed-up."""
    calls = [name for name in CALLS if any(name in run.by_call() for run in runs)]
    columns = sum(len(run.sizes()) for run in runs)
    size = (max(8, 3.2 + 0.5 * columns), 2 + 0.28 * len(calls))
    figure = Figure(figsize=size, layout="constrained")
    [panels] = figure.subplots(1, len(runs), sharey=True, squeeze=False)
    for axes, run in zip(panels, runs, strict=True):
        image = _draw_run(axes, run, calls)
    panels[0].set_yticks(range(len(calls)), map(title, calls))
    bar = figure.colorbar(image, ax=panels, fraction=0.02, pad=0.01, extend="both")
    ticks = [1 / _EXTREME, 0.5, 1, 2, _EXTREME]
    bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
    bar.minorticks_off()
    figure.suptitle(f"Gangline's speed-up over Open MPI, on {machine}", fontweight="bold")
    figure.supxlabel(
        "Above 1 (blue), Gangline is faster. A call marked \N{DAGGER} has no target.",
        fontsize="medium",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _draw_run(axes: Axes, run: Run, calls: list[str]) -> AxesImage:
    sizes = run.sizes()
    speedups = np.full((len(calls), len(sizes)), np.nan)
    for name, cells in run.by_call().items():
        row = calls.index(name)
        for column, cell in enumerate(cells):
            speedups[row, column] = cell.speedup
            colour = "black" if 0.42 < cell.speedup < 2.4 else "white"
            text = f"{cell.speedup:.2f}"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=9)
    axes.set_xticks(range(len(sizes)), map(format_size, sizes), fontsize=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(run.title, fontsize="medium")
    return axes.imshow(speedups, cmap="RdBu", norm=LogNorm(1 / _EXTREME, _EXTREME), aspect="auto")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=saved)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("docs/images/peers.png"))
    options = parser.parse_args(argv)
    draw(*options.figures, options.picture)


if __name__ == "__main__":
    main()
