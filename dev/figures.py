"""The look that all the plots share."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

matplotlib.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
RANK_COLOURS = ["#4477aa", "#ee7733", "#228833", "#aa3377"]  # told apart with any colour vision


def figure(columns: int, rows: int = 1, height: float = 3, **sharing: bool) -> tuple[Any, Any]:
    """Returns the figure and its axes, as a flat list."""
    canvas = Figure(figsize=(9, height), layout="constrained")
    return canvas, list(canvas.subplots(rows, columns, squeeze=False, **sharing).flat)


def short(count: float, _: object = None) -> str:
    for unit, size in (("M", 2**20), ("K", 2**10)):
        if count >= size:
            return f"{count / size:g}{unit}"
    return f"{count:g}"


def label_powers_of_two(axes: Any, label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xlabel(label)
    axes.xaxis.set_major_formatter(FuncFormatter(short))
    axes.xaxis.set_minor_locator(NullLocator())


def save(canvas: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=100, metadata={"Software": None} if path.suffix == ".png" else None)
    print(f"wrote {path}")
