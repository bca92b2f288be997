"""Speed targets, and how a benchmark reports them."""

import argparse
import json
import os
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from gangline.cli._benchmark.report import table


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    relation: Literal["at least", "at most"]
    bound: float
    unit: str = "x"

    @property
    def holds(self) -> bool:
        if self.relation == "at least":
            return self.measured >= self.bound
        return self.measured <= self.bound


def parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the options that the benchmarks share."""
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--repeats", type=positive, default=3, help="turns or trials to take")
    result.add_argument("--json", type=_new_file, metavar="FILE", help="also save the figures")
    return result


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def interpreter(text: str) -> str:
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"there is no program {text}")
    return os.path.abspath(path)  # following symbolic links would leave its virtual environment


def conclude(targets: list[Target], figures: object, path: Path | None) -> None:
    """Prints whether each target holds, and saves everything to `path`."""
    lines = [["target", "measured", "needs", ""]]
    lines += [
        [
            target.what,
            f"{target.measured:.2f}{target.unit}",
            f"{target.relation} {target.bound:.3g}{target.unit}",
            "holds" if target.holds else "MISSED",
        ]
        for target in targets
    ]
    if targets:
        print(f"\n{table(lines, left=1)}")
    print(f"\nOn {_machine()}.")
    if path:
        judged = [asdict(target) | {"holds": target.holds} for target in targets]
        document = {"machine": _machine(), "figures": figures, "targets": judged}
        path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _new_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no directory {Path(text).parent}")
    return Path(text)


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"
