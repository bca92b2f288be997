"""The outcome of `gangline bench` as text, as JSON and as a picture."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from .sweep import BY_HAND, GANGLINE, Outcome, Plan, Row
from .units import format_size


def table(lines: list[list[str]], left: int = 0) -> str:
    """Aligns columns: the first `left` of them to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pad = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    return "\n".join(
        "  ".join(pad[i](cell, widths[i]) for i, cell in enumerate(line)).rstrip() for line in lines
    )


def format_time(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 1000 else 0}f}"


def as_text(plan: Plan, outcome: Outcome) -> str:
    series = _series(outcome)
    parts = []
    for (collective, method), rows in series.items():
        lines = [["size", "count", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong"]]
        lines += [
            [
                format_size(row.bytes),
                str(row.count),
                format_time(row.microseconds),
                f"{row.algorithm_gb_per_s:.3f}",
                f"{row.bus_gb_per_s:.3f}",
                str(row.wrong),
            ]
            for row in rows
        ]
        parts.append(f"{_label(collective, method)}\n{table(lines)}")
    if ("all_reduce", BY_HAND) in series:
        parts.append(f"all_reduce: speed-up over each baseline\n{table(list(_speedups(series)))}")
    return "\n\n".join([_title(plan, outcome), *parts, *outcome.notes])


def as_json(plan: Plan, outcome: Outcome) -> str:
    document = {
        "members": outcome.members,
        "hosts": outcome.hosts,
        "dtype": plan.dtype,
        "op": plan.op,
        "compress": plan.compress,
        "device": plan.device,
        "notes": outcome.notes,
        "rows": outcome.rows,
    }
    return msgspec.json.format(msgspec.json.encode(document)).decode()


def plot(plan: Plan, outcome: Outcome, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    figure.suptitle(_title(plan, outcome))
    time, bandwidth = figure.subplots(1, 2)
    for index, ((collective, method), rows) in enumerate(_series(outcome).items()):
        style = {"label": _label(collective, method), "color": f"C{index}"}
        sizes = [row.bytes for row in rows]
        if collective == "barrier":
            time.axhline(rows[0].microseconds, linestyle=":", **style)
        else:
            time.plot(sizes, [row.microseconds for row in rows], "o-", **style)
            bandwidth.plot(sizes, [row.bus_gb_per_s for row in rows], "o-", **style)
    ticks = sorted({row.bytes for row in outcome.rows} - {0})
    for axes in (time, bandwidth):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(format_size, ticks), rotation=45, ha="right")
        axes.grid(alpha=0.3)
    time.set(yscale="log", ylabel="time (\N{MICRO SIGN}s)")
    bandwidth.set(ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    time.legend()
    figure.savefig(path, dpi=120)


def _title(plan: Plan, outcome: Outcome) -> str:
    def counted(number: int, noun: str) -> str:
        return f"{number} {noun}" + "s" * (number != 1)

    compress = f", compress={plan.compress}" if plan.compress else ""
    return (
        f"{counted(outcome.members, 'member')} on {counted(outcome.hosts, 'host')}: "
        f"{plan.dtype} on {plan.device}, op={plan.op}{compress}"
    )


def _label(collective: str, method: str) -> str:
    return collective if method == GANGLINE else f"{collective} ({method})"


def _series(outcome: Outcome) -> dict[tuple[str, str], list[Row]]:
    series: dict[tuple[str, str], list[Row]] = {}
    for row in outcome.rows:
        series.setdefault((row.collective, row.method), []).append(row)
    return series


def _speedups(series: dict[tuple[str, str], list[Row]]) -> Iterator[list[str]]:
    rows = {method: rows for (name, method), rows in series.items() if name == "all_reduce"}
    baselines = [method for method in rows if method != GANGLINE]
    yield ["size", *(f"against {baseline}" for baseline in baselines)]
    for i, row in enumerate(rows[GANGLINE]):
        ratios = (rows[base][i].microseconds / row.microseconds for base in baselines)
        yield [format_size(row.bytes), *(f"{ratio:.2f}x" for ratio in ratios)]
