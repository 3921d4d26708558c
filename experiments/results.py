"""Where experiments put their tables, figures and JSON."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from rich import box
from rich.console import Console
from rich.table import Table

FOLDER = Path(__file__).resolve().parent / "results"
FOLDER.mkdir(exist_ok=True)
plt.switch_backend("agg")
plt.rcParams.update(
    {"axes.grid": True, "grid.alpha": 0.25, "font.size": 9, "legend.frameon": False}
)


def save_table(name, rows):
    """Print a list of dicts as a Markdown table, and save it as JSON."""
    (FOLDER / f"{name}.json").write_text(json.dumps(rows, indent=1))
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        table.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells))
    Console(width=220, markup=False).print(name, table)


def new_figure(columns=1, width=5.2, height=3.6):
    return plt.subplots(1, columns, figsize=(width * columns, height), layout="constrained")[1]


def save_figure(name):
    plt.savefig(FOLDER / f"{name}.png", dpi=110)
    plt.close()
