"""`pullback compare`: several runs' best values, and the settings that differ."""

import contextlib
import json
import math
import tomllib
import zlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from pullback._base.errors import ArgumentError, FormatError
from pullback._cli.inspect import rows_of
from pullback._cli.text import print_table
from pullback._storage.folder import Folder
from pullback.config._training import RESOLVED
from pullback.train import _direction
from pullback.train._reporters import plots
from pullback.train._reporters.history import chosen_names, numbers_of
from pullback.train._reporters.settings import plain_settings
from pullback.train._reporters.text import number, printable
from pullback.train._resume.settings import Timeline, is_incidental
from pullback.train._resume.store import Store

_MOST_SETTINGS, _MOST_COLORS, _LONGEST_CELL = 8, 10, 24


class _RunSummary(NamedTuple):
    name: str
    rows: list[dict[str, float]]
    settings: dict[str, Any]
    shapes: dict[str, str]
    is_finished: bool

    def best(self, column: str, mode: str | None) -> dict[str, float] | None:
        """Return the first row with the best value, or the last if neither way is better."""
        rows = [row for row in self.rows if not math.isnan(row.get(column, math.nan))]
        choose = {"min": min, "max": max}.get(mode or "")
        return (choose(rows, key=lambda x: x[column]) if choose else rows[-1]) if rows else None


def compare(
    runs: Annotated[list[str], typer.Argument(help="Run folders: paths or URLs.")],
    by: Annotated[
        str | None, typer.Option(help="The column that ranks the runs. By default the loss.")
    ] = None,
    mode: Annotated[
        str | None, typer.Option(help='"min" or "max", if the name of --by does not tell.')
    ] = None,
    plot: Annotated[Path, typer.Option(help="The picture to write.")] = Path("compare.png"),
    full: Annotated[
        bool, typer.Option("--full", help="Show training's columns too, and every setting.")
    ] = False,
) -> None:
    """Rank runs by their best values, with the settings that differ, and plot their curves."""
    found = _read_all(runs)
    known = chosen_names([row for run in found for row in run.rows], None)
    by = by or next((x for x in ("valid/loss", "train/loss", *known) if x in known), None)
    if by is None or by not in known:
        have = f"only {', '.join(known)}" if known else "since none has finished an epoch"
        raise ArgumentError(printable(f"The runs have no {by or 'values'} to compare, {have}."))
    if not (mode := _direction.checked(mode) or _direction.implied_by(by)):
        hint = "Pass --mode min or --mode max."
        raise ArgumentError(f"It is not known whether less or more of {by!r} is better.", hint=hint)
    has_validation = any(name.startswith("valid/") for name in known)
    others = [x for x in known if full or not (has_validation and x.startswith("train/"))]
    modes = {name: _direction.implied_by(name) for name in [by, *others]}
    columns: dict[str, str | None] = {**modes, by: mode}

    def badness(run: _RunSummary) -> float:
        row = run.best(by, mode)
        return math.inf if row is None else row[by] * (1 if mode == "min" else -1)

    found.sort(key=badness)
    _print(found, columns, full)
    _draw(found, columns, plot)
    print(f"The curves are in {printable(str(plot))}.")


def _read_all(paths: list[str]) -> list[_RunSummary]:
    """A pattern such as `runs/*` may match other things too."""
    folders = list(map(Folder, dict.fromkeys(paths)))
    logs = {x: x.read("log.jsonl") if x.exists() else None for x in folders}
    urls = [folder.url for folder, log in logs.items() if log is not None]
    if not urls:
        raise FormatError(f"There is no run folder, with a log.jsonl, at {folders[0].url}.")
    parents = {url.rpartition("/")[0] for url in urls}
    shared = f"{parents.pop()}/" if len(parents) == 1 else ""
    for folder in [folder for folder, log in logs.items() if log is None]:
        print(printable(f"{folder.url} is left out: it is no run folder."))
    return [
        _read(folder, folder.url.removeprefix(shared), log)
        for folder, log in logs.items()
        if log is not None
    ]


def _read(folder: Folder, name: str, log: bytes) -> _RunSummary:
    rows = [numbers_of(row) for row in rows_of(log, f"{folder.url}/log.jsonl")]
    if (header := Store(folder).newest(verify=False)) is None:
        return _RunSummary(name, rows, {}, {}, False)
    timeline, identity = Timeline(header.content["settings"]), header.content.get("identity", {})
    settings = {}
    with contextlib.suppress(ValueError):
        entries = tomllib.loads((folder.read(RESOLVED) or b"").decode()).items()
        settings = {k: x for k, x in entries if not isinstance(x, dict | list) and k != "run_dir"}
    settings |= plain_settings(timeline[0])
    for path, values in identity.get("schedules", {}).items():
        settings[path] = f"{settings.get(path, '')} from {values[0]:.3g}"
    constants = identity.get("constants", {}).items()
    settings |= {k.replace(".keywords", ""): x for k, x in constants if not isinstance(x, str)}
    settings |= zip(("seed", "shuffle seed"), identity.get("seeds", {}).values(), strict=False)
    for source, data in identity.get("data", {}).items():
        checksum = zlib.crc32(json.dumps(data["fingerprints"][0]).encode())
        settings[f"{source} data"] = f"#{checksum:08x}"
    tensors = {k: x["tensor"] for k, x in timeline.latest.items() if "tensor" in _as_dict(x)}
    shapes = {k: x for k, x in tensors.items() if not k.startswith(("optimizer.", "callbacks."))}
    settings = {
        name: x
        for name, x in settings.items()
        if x is not None and not is_incidental(x)
        if name.endswith(".frozen") or name.rpartition(".")[0] not in shapes  # A lazy tensor's.
    }
    return _RunSummary(name, rows, settings, shapes, header.content["finished"])


def _as_dict(setting: Any) -> dict[str, Any]:
    return setting if isinstance(setting, dict) else {}


def _differing(runs: list[_RunSummary]) -> dict[str, list[Any]]:
    """Return each run's value of the settings that differ, without those that others explain."""
    found: dict[str, list[Any]] = {}
    has_any, patterns = [bool(run.settings) for run in runs], set[Any]()
    tables = [run.settings | run.shapes for run in runs]
    for name in dict.fromkeys(
        [k for x in runs for k in x.settings] + [k for x in tables for k in x]
    ):
        values = [table.get(name) for table in tables]
        texts = [repr(x) for x, is_known in zip(values, has_any, strict=True) if is_known]
        is_a_part = any(name.startswith(f"{each}.") for each in found)
        # Of a model, one width changes many layers and shapes, and one rate of dropout many layers.
        is_shape = any(name in run.shapes for run in runs)
        grouping = tuple(map(texts.index, texts))
        is_of_model = is_shape or name.startswith("model.")
        is_repeated = is_of_model and (grouping if is_shape else tuple(texts)) in patterns
        if len(set(texts) - ({"None"} if is_a_part else set())) > 1 and not is_repeated:
            found[name] = values
            patterns.update([grouping, tuple(texts)] if is_of_model else ())
    return found


def _print(runs: list[_RunSummary], columns: dict[str, str | None], full: bool) -> None:
    differing = _differing(runs)
    shown = dict([*differing.items()][: None if full else _MOST_SETTINGS])
    (by, mode), *others = columns.items()
    header = ["run", by, "at epoch", *[x if best else f"last {x}" for x, best in others], *shown]
    table = []
    for place, run in enumerate(runs):
        bests = [(run.best(name, mode), name) for name, mode in columns.items()]
        values = [number(row[name]) if row else "" for row, name in bests]
        epoch = f"{bests[0][0]['epoch']} of {run.rows[-1]['epoch']}" if bests[0][0] else ""
        epoch += "" if run.is_finished else " (unfinished)"
        settings = [_cell(each[place], full) for each in shown.values()]
        table.append([run.name, values[0], epoch.strip(), *values[1:], *settings])
    print_table(header, table)
    print(f"\nEach value is the run's best, and the {'lowest' if mode == 'min' else 'highest'} "
          f"{printable(by)} comes first.")  # fmt: skip
    if rest := len(differing) - len(shown):
        print(f"{rest} more settings differ, which --full shows.")


def _cell(value: Any, full: bool) -> str:
    if isinstance(value, list):
        text = ", ".join(_cell(each, full) for each in value)
    else:
        text = "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    if full and isinstance(value, float):
        return repr(value)
    return text if full or len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 3]}..."


def _scale(axes: Any, values: list[float], mode: str | None) -> None:
    """Fit a panel to the best runs. With a wide range, as when one diverges, it is logarithmic."""
    from matplotlib.ticker import LogLocator, NullFormatter

    finite = list(filter(math.isfinite, values))
    if not finite or (low := min(finite)) == (high := max(finite)):
        return
    if mode == "min" and 0 < 8 * low < high:
        axes.set(yscale="log", ylim=(low / 1.15, high * 1.15))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)


def _draw(runs: list[_RunSummary], columns: dict[str, str | None], path: Path) -> None:
    """The best runs get colours, and a point at their best epoch. The rest are grey."""
    from matplotlib.ticker import MaxNLocator

    panels = plots.panels(list(columns), "epoch", columns=2 if len(columns) == 4 else 3)
    colored = len(runs) if len(runs) <= _MOST_COLORS else _MOST_COLORS - 3  # The eighth is grey.
    for axes, (name, mode) in zip(panels, columns.items(), strict=True):
        for place, run in enumerate(runs):
            rows, best = [row for row in run.rows if name in row], run.best(name, mode)
            style: dict[str, Any] = {"color": "0.8", "linewidth": 1}
            if place < colored:
                marked = [rows.index(best)] if best else []
                style = {"color": f"C{place}", "marker": "o", "markevery": marked}
            points = [row["epoch"] for row in rows], [row[name] for row in rows]
            axes.plot(*points, zorder=3 - place / len(runs), **style)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        _scale(axes, [row[name] for run in runs[:colored] for row in run.rows if name in row], mode)
    figure = plots.figure_of(panels[0])
    figure.set_figwidth(figure.get_figwidth() + 1.5)
    rest = [f"{len(runs) - colored} others"] * (len(runs) > colored)
    labels = [run.name for run in runs[:colored]] + rest
    corner = panels[min(len(panels), 2 if len(panels) == 4 else 3) - 1]
    plots.add_legend(corner, labels, loc="upper left", bbox_to_anchor=(1, 1))
    Folder(path.parent).write(path.name, plots.as_png(figure))
