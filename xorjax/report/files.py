"""The files of a report: its page, its figures and its tables."""

from collections.abc import Callable, Mapping

from xorjax.report.contents import report_sections
from xorjax.report.evidence import MAX_DRAWN_TASKS, Evidence
from xorjax.report.exhibit import Exhibit
from xorjax.report.markup import latex, markdown
from xorjax.report.page import draw_all, report_page
from xorjax.report.task_view import task_views
from xorjax.store.folder import FIGURES, REPORT, TABLES


def report_files(
    evidence: Evidence, exhibits: Mapping[str, Exhibit], metric: str | None, warn: Callable[[str], None]
) -> dict[str, bytes]:
    """By their paths in the output folder."""
    tasks = task_views(evidence, metric)
    sections = report_sections(evidence, tasks, exhibits)
    pictures = [picture for section in sections for picture in section.pictures[:MAX_DRAWN_TASKS]]
    drawings = draw_all(pictures, ("svg", "pdf"), warn)
    files = {f"{FIGURES}/{name}.{kind}": content for name, own in drawings.items() for kind, content in own.items()}
    for sheet in (sheet for section in sections for sheet in (section.sheet, section.other_metrics) if sheet):
        files |= {
            f"{TABLES}/{sheet.name}.md": markdown(sheet).encode(),
            f"{TABLES}/{sheet.name}.tex": latex(sheet).encode(),
        }
    return files | {REPORT: report_page(evidence, tasks, sections, drawings).encode()}
