"""Renders the files of a report, and what a notebook shows of results and of a model."""

import base64
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jinja2

from xorjax.core.formatting import counted
from xorjax.metrics.names import SOLVED
from xorjax.report.contents import report_sections
from xorjax.report.data import MAX_DRAWN_TASKS, ReportData
from xorjax.report.figures.canvas import COLUMN, rendered
from xorjax.report.findings import cautions, task_findings
from xorjax.report.knockout_page import knockout_pictures
from xorjax.report.knockout_view import KnockoutView
from xorjax.report.markup import latex, latex_figure, markdown
from xorjax.report.model_pictures import attention_pictures, surface_pictures
from xorjax.report.model_view import ModelView
from xorjax.report.picture import Picture, has_intervals
from xorjax.report.task_view import TaskView, task_views
from xorjax.store.folder import FIGURES, REPORT, TABLES
from xorjax.store.tables import csv_bytes

Drawings = dict[str, dict[str, bytes]]
"""By figure and format."""
_FORMATS = {"pdf": "PDF", "svg": "SVG", "tex": "LaTeX", "md": "Markdown", "csv": "CSV"}
_NARROW = "narrow"
"""The format of a figure's SVG for phones, which only the page holds."""
_PIXELS_AN_INCH, _LEAST_PIXELS_AN_INCH = 126, 104
"""At these, type of 7 points has 12 and 10 pixels."""
_COVERAGE = (
    "The intervals cover the luck of the seeds, and not the choice of test data: "
    "other test examples would give somewhat different scores."
)


def report_files(
    data: ReportData, model_views: Mapping[str, ModelView], metric: str | None, warn: Callable[[str], None]
) -> dict[str, bytes]:
    """Makes the page, the figures and the tables, by their paths in the output folder."""
    tasks = task_views(data, metric)
    sections = report_sections(data, tasks, model_views)
    drawings: Drawings = {}
    files: dict[str, bytes] = {}
    for picture in (picture for section in sections for picture in section.pictures):
        try:
            drawings[picture.name] = _drawn(picture, ("svg", "pdf"))
            files |= _figure_files(picture, drawings[picture.name])
        except Exception as error:
            warn(f"the figure {picture.name} could not be drawn: {type(error).__name__}: {error}")
    for sheet in (sheet for section in sections for sheet in section.sheets):
        exports = {"tex": latex(sheet).encode(), "md": markdown(sheet).encode(), "csv": csv_bytes(sheet.frame)}
        files |= {f"{TABLES}/{sheet.name}.{kind}": content for kind, content in exports.items()}
    page = _filled("report.html", drawings, files, sections=sections, **_opening(data, tasks))
    return files | {REPORT: page.encode()}


def _drawn(picture: Picture, formats: Sequence[str]) -> dict[str, bytes]:
    drawing = rendered(picture.draw, formats)
    if picture.draw_narrow and _inches(drawing["svg"]) > COLUMN:
        drawing[_NARROW] = rendered(picture.draw_narrow, ["svg"])["svg"]
    return drawing


def _figure_files(picture: Picture, drawing: Mapping[str, bytes]) -> dict[str, bytes]:
    snippet = latex_figure(picture.name, picture.caption, _inches(drawing["svg"]))
    exports = {"pdf": drawing["pdf"], "svg": drawing["svg"], "tex": snippet.encode()}
    exports |= {} if picture.numbers is None else {"csv": csv_bytes(picture.numbers)}
    return {f"{FIGURES}/{picture.name}.{kind}": content for kind, content in exports.items()}


def results_html(data: ReportData) -> str:
    """The findings, the grid, and the comparisons or effects."""
    tasks = task_views(data)
    sections = report_sections(data, tasks, {})
    pictures = [
        p for section in sections for p in section.pictures if p.name.startswith(("grid", "comparisons", "effects"))
    ]
    drawings = {picture.name: rendered(picture.draw, ["svg"]) for picture in pictures if not picture.grid}
    return _filled("notebook.html", drawings, (), pictures=pictures, **_opening(data, tasks))


def model_html(view: ModelView) -> str:
    pictures = [*attention_pictures(view), *surface_pictures(view)]
    drawings = {picture.name: rendered(picture.draw, ["svg"]) for picture in pictures}
    return _filled("notebook.html", drawings, (), pictures=pictures, explanation=view.explanation)


def knockouts_html(view: KnockoutView) -> str:
    pictures = knockout_pictures(view)
    drawings = {picture.name: rendered(picture.draw, ["svg"]) for picture in pictures}
    return _filled("notebook.html", drawings, (), pictures=pictures, title=view.title, sentences=view.findings)


def _opening(data: ReportData, tasks: Sequence[TaskView]) -> dict[str, Any]:
    summary, notes = data.summary, cautions(data)
    count = len(summary.tasks)
    if count > MAX_DRAWN_TASKS:
        shown = f"findings and grids for the first {len(tasks)}, and " if count > len(tasks) else ""
        shown += f"figures for the first {MAX_DRAWN_TASKS}"
        notes.append(f"Capped: of {count:,} tasks, this page has {shown}. The CSV files hold them all.")
    subject = tasks[0].name if count == 1 else counted(count, "task")
    size = f"{counted(len(summary.design.tasks), 'cell')} on {subject}, with {counted(data.seeds, 'seed')} each"
    headed = {task.name if count > 1 else "": task for task in tasks}
    return {
        "summary": summary,
        "size": size,
        "cautions": notes,
        "findings": {"": summary.overview} | {heading: task_findings(task) for heading, task in headed.items()},
        "asked": {heading: task.notes.asked for heading, task in headed.items() if task.notes.asked},
        "coverage": _COVERAGE if any(map(_has_intervals_on_test_data, tasks)) else "",
    }


def _has_intervals_on_test_data(task: TaskView) -> bool:
    # Earlier releases did not record `holds_out`, but only the block is compared by its success rate.
    holds_out = task.notes.holds_out and task.notes.metric != SOLVED
    has_any = task.notes.goal or any(tests["low"].notna().any() for tests in (task.comparisons, task.effects))
    return bool(has_intervals(task) and has_any and holds_out)


def _filled(template: str, drawings: Drawings, paths: Collection[str], **values: Any) -> str:
    """Renders a template. `paths` are the files that it may link to."""

    def links(folder: str, name: str) -> dict[str, str]:
        return {title: path for kind, title in _FORMATS.items() if (path := f"{folder}/{name}.{kind}") in paths}

    def images(kind: str) -> dict[str, Any]:
        return {name: _image(drawing[kind]) for name, drawing in drawings.items() if kind in drawing}

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("xorjax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(images=images("svg"), narrow_images=images(_NARROW), links=links)
    return environment.get_template(template).render(values)


def _inches(svg: bytes) -> float:
    (points,) = re.findall(rb'<svg [^>]*?width="([\d.]+)pt"', svg)
    return float(points) / 72


def _image(svg: bytes) -> dict[str, Any]:
    """Embeds a figure as an image, so that its ids and styles stay its own. It shrinks only while it stays legible."""
    inches = _inches(svg)
    return {
        "source": "data:image/svg+xml;base64," + base64.b64encode(svg).decode(),
        "width": round(_PIXELS_AN_INCH * inches),
        "least": round(_LEAST_PIXELS_AN_INCH * inches),
        "is_wide": inches > 1.1 * COLUMN,
    }
