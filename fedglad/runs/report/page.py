"""report.html: one file with no scripts, which fetches nothing."""

import functools
from typing import Any

import jinja2

from fedglad.core.errors import InputError
from fedglad.core.files import write_text
from fedglad.evaluation import sites, tables
from fedglad.events import Listener, Notice
from fedglad.runs.estimate import size
from fedglad.runs.folder import RunFolder
from fedglad.runs.report import comparison, galleries, progress, settings
from fedglad.runs.report.records import RunRecord

KIND = "fedglad report"
MOST_IN_FULL = 8
"""A comparison holds the whole report of its first few runs only, since pictures are heavy."""


def report_run(folder: RunFolder, summary: dict[str, Any], listener: Listener) -> None:
    """Write the report of a run that is finishing."""
    try:
        run = RunRecord.read(folder.path, folder.path.resolve().name, summary)
        write_text(folder.report, render([run], listener))
    except Exception as error:  # a page is not worth a run
        listener(Notice(f"Could not write {folder.report}: {error}. The results are not affected."))


def render(runs: list[RunRecord], listener: Listener) -> str:
    def galleries_of(run: RunRecord) -> galleries.Galleries | None:
        try:
            return galleries.Galleries.of(run) if run.summary["synthetic_images"] else None
        except InputError as error:
            listener(Notice(f"The report leaves out the images of {run.name}. {error}"))
            return None

    template = _templates().get_template("run.html" if len(runs) == 1 else "runs.html")
    page = template.render(runs=runs, kind=KIND, most_in_full=MOST_IN_FULL, galleries_of=galleries_of)
    return page.encode(errors="backslashreplace").decode()  # a folder's name need not be valid text


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedglad.runs.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    modules = {"comparison": comparison, "galleries": galleries, "progress": progress, "settings": settings}
    templates.globals |= modules | {"sites": sites, "tables": tables, "zip": zip}
    templates.filters |= {"percent": tables.percent, "count": "{:,}".format, "size": size}
    templates.filters |= {"lead": tables.lead, "headline": tables.headline}
    return templates
