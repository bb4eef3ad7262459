"""The training report as one HTML page, which needs no other file."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

from uhd.errors import TrainingError
from uhd.models.forest import Floats
from uhd.training.report import TrainingReport
from umd.files.errors import install_hint

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .8em .2em 0; border-bottom: 1px solid #ddd; text-align: left; overflow-wrap: break-word }
img { max-width: 100% }
meter { width: 10em }
"""


def render(report: TrainingReport, efficiencies: Mapping[str, Floats]) -> bytes:
    """The page. `efficiencies` has, for each ranking, best time / chosen time on each held-out problem."""
    title = escape(f"Kernel selection: {report.name} on {report.arch}")
    header, *quality = report.quality_table()
    worst = [
        [
            pick.benchmark,
            pick.chosen,
            f"{pick.chosen_ms:.4g}",
            pick.best,
            f"{pick.best_ms:.4g}",
            f"{pick.efficiency:.3f}",
        ]
        for pick in report.worst_picks
    ]
    most = max(report.importance.values()) or 1
    importance = [
        f"<tr><td><meter value={share / most:.3f}></meter><td>{share:.1%}<td><code>{escape(feature)}</code>"
        for feature, share in report.importance.items()
    ]
    never_win = "".join(f"<li>{escape(kernel)}" for kernel in report.never_win)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<p>{escape(report.summary())}</p>
{_table(header, quality)}
<ul>{"".join(f"<li>{escape(note)}" for note in report.notes())}</ul>
<h2>Distribution of efficiency</h2>
<img alt="For each efficiency, the share of problems at or below it" src="{_chart(efficiencies)}">
<h2>Worst picks</h2>
{_table(["benchmark", "chosen", "ms", "best", "ms", "efficiency"], worst) if worst else "<p>Every pick was the best."}
<h2>Feature importance</h2>
<table>{"".join(importance)}</table>
<h2>Kernels that never win</h2>
{f"<ul>{never_win}</ul>" if never_win else "<p>Every kernel is the fastest on some problem."}
""".encode(errors="backslashreplace")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in rows]
    return "\n".join(["<table><tr>" + "".join(f"<th>{escape(cell)}" for cell in header), *lines, "</table>"])


def _chart(efficiencies: Mapping[str, Floats]) -> str:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise TrainingError(f"the report needs matplotlib; {install_hint('train')}") from None
    # The salt and the missing date make equal reports equal files. Names are text, never TeX.
    with rc_context({"svg.hashsalt": "ukd", "svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(8, 3.6))
        # The margins are fixed, since an automatic layout draws everything twice.
        axes = figure.add_axes((0.1, 0.14, 0.88, 0.83))
        lines = [
            axes.step(np.sort(each), np.linspace(100 / len(each), 100, len(each)), where="post")[0]
            for each in efficiencies.values()
        ]
        axes.set(xlabel="best time / chosen time", ylabel="problems at or below", xlim=(0, 1.01), yscale="log")
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.tick_params(which="minor", labelleft=False)
        axes.grid(alpha=0.3)
        axes.legend(lines, ["".join(filter(str.isprintable, name.replace("_", " "))) for name in efficiencies])
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
