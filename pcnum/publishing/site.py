"""The site: findings, figures, notebooks, manual and API reference, which Sphinx builds from a copy of the sources."""

import io
import re
import shutil
import string
from collections.abc import Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import nbformat
from nbformat.v4 import new_markdown_cell, new_notebook
from sphinx.application import Sphinx
from sphinx.util.console import strip_escape_sequences
from sphinx.util.docutils import docutils_namespace, patch_docutils

from pcnum.circuit.files import atomic
from pcnum.experiments import catalog
from pcnum.experiments.recorded import RESULTS, SHIPPED, results_in
from pcnum.publishing import gallery
from pcnum.publishing.claims import claims_page

SITE = Path("build/site")
WARNINGS = SITE / "warnings.txt"
_FORMATS = {"PDF": "pdf", "PNG": "png", "LaTeX table": "tex"}
_LINKED = [f"{top}/**/*.{kind}" for top in ("figures", "notebooks") for kind in (*_FORMATS.values(), "jpg", "svg")]
_MARK = re.compile(rb'<meta (name="generator" content="pcnum"|content="pcnum" name="generator")')
_WAY_IN = f"""<!DOCTYPE html>
<meta charset="utf-8">
<meta name="generator" content="pcnum">
<meta http-equiv="refresh" content="0; url={SITE.as_posix()}/index.html">
<title>pcnum</title>
<a href="{SITE.as_posix()}/index.html">The site</a>, which <code>pcnum reproduce</code> builds
"""


def check_replaceable(folder: Path) -> None:
    """Refuse if the site, or the page that leads to it, would replace something of the user's."""
    for path, page in ((folder / "index.html", folder / "index.html"), (folder / SITE, folder / SITE / "index.html")):
        if path.exists() and not (page.is_file() and _MARK.search(page.read_bytes())):
            raise ValueError(f"{path} exists and is not pcnum's, so it will not be replaced; move it away first")


def build(folder: Path, notebooks: Mapping[str, Any]) -> list[str]:
    """Write the site of these notebooks and of the folder's results and figures. Returns Sphinx's warnings."""
    with TemporaryDirectory() as temporary:
        work = Path(temporary).resolve()
        source, html, warnings = work / "source", work / "html", io.StringIO()
        _gather(folder, notebooks, source)
        with patch_docutils(source), docutils_namespace():
            Sphinx(source, source, html, work / "doctrees", "html", status=None, warning=warnings).build()
        check_replaceable(folder)  # again, since the notebooks took minutes
        with atomic(folder / SITE / "index.html") as page:  # first, since it marks the rest as ours
            shutil.copyfile(html / "index.html", page)
        for hashed in ("_images", "_downloads"):  # their names change with each run, so they would pile up
            shutil.rmtree(folder / SITE / hashed, ignore_errors=True)
        shutil.copytree(html, folder / SITE, dirs_exist_ok=True)
    with atomic(folder / "index.html") as page:
        page.write_text(_WAY_IN, encoding="utf-8")
    lines = strip_escape_sequences(warnings.getvalue()).replace(f"{source}/", "")
    (folder / WARNINGS).write_text(lines, encoding="utf-8")
    return lines.splitlines()


def _gather(folder: Path, notebooks: Mapping[str, Any], source: Path) -> None:
    """Lay the sources out as a checkout is, so that a link which works on a git host works in the site.

    The manual is the installed pcnum's, like the API reference, since the folder's copy may be an older release's.
    """
    results = results_in(folder)
    shutil.copytree(SHIPPED / "docs" / "site", source)
    for origin, pattern, target in (
        (SHIPPED, "docs/*.*", source),
        (SHIPPED, "data/README.md", source),
        (results, "*.csv", source / RESULTS),
        *((folder, pattern, source) for pattern in _LINKED),
    ):
        for file in origin.glob(pattern):
            copy = target / file.relative_to(origin)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    captions = {name: gallery.caption(name, results) for name in catalog.EXPERIMENTS}
    figures = {name: _figure(name, caption, source, notebooks) for name, caption in captions.items()}
    failed = [name for name, notebook in notebooks.items() if problem(notebook)]
    findings = [f":::{{error}}\nThe notebook {_link(name)} failed.\n:::" for name in failed]
    findings += [f"## {it.finding}\n\n{figures[name]}" for name, it in catalog.EXPERIMENTS.items() if it.finding]
    pages = {
        "findings.md": findings,
        "figures.md": ["# Figures", *(f"## {name}\n\n{figure}" for name, figure in figures.items())],
        "docs/claims.md": [claims_page(results)],
    }
    for name, parts in pages.items():
        (source / name).write_text("\n\n".join(parts), encoding="utf-8")
    (source / "notebooks").mkdir(exist_ok=True)
    for name, notebook in notebooks.items():
        nbformat.write(_as_page(name, notebook), source / "notebooks" / f"{name}.ipynb")


def _figure(name: str, caption: str | None, source: Path, notebooks: Collection[str]) -> str:
    """A figure with its caption and links, in Markdown. Without its runs, a file of that name is out of date."""
    if caption is None:
        return "Not run: the results have no rows for this figure."
    if not (source / "figures" / f"{name}.png").exists():
        return f"{_text(caption)}\n\nThe picture is not drawn yet. `pcnum reproduce` without `--only` draws it."
    files = {kind: f"figures/{name}.{suffix}" for kind, suffix in _FORMATS.items()}
    links = [f"[{kind}]({file})" for kind, file in files.items() if (source / file).exists()]
    if (notebook := catalog.EXPERIMENTS[name].notebook) in notebooks:
        links.append(f"Notebook {_link(notebook)}")
    return f":::{{figure}} figures/{name}.png\n:alt: {name}\n:scale: 60\n\n{_text(caption)}\n\n{' · '.join(links)}\n:::"


def _as_page(name: str, notebook: Any) -> Any:
    """The notebook with a note on its run, and with a title, without which the navigation would leave it out."""
    run, cells = notebook.metadata.get("pcnum"), list(notebook.cells)
    if problem(notebook):
        note = f":::{{error}}\n{_text(problem(notebook))}\n:::"
    elif run:
        note = f"*Run on {_text(run['hardware'])}.*"
    else:
        note = ":::{note}\nNot run here. Any outputs are those that were saved in the notebook's file.\n:::"
    if not (cells and cells[0].cell_type == "markdown" and cells[0].source.startswith("# ")):
        cells.insert(0, new_markdown_cell(f"# {_text(name)}"))
    cells.insert(1, new_markdown_cell(note))
    return new_notebook(cells=cells, metadata=notebook.metadata)


def problem(notebook: Any) -> str:
    """Why the notebook's run failed, or "" if it did not."""
    return notebook.metadata.get("pcnum", {}).get("problem", "")


def _link(notebook: str) -> str:
    return f"[{_text(notebook)}](notebooks/{quote(notebook)}.ipynb)"


def _text(text: str) -> str:
    """One line of Markdown that shows `text` as it is."""
    return re.sub(f"[{re.escape(string.punctuation)}]", r"\\\g<0>", " ".join(text.split()))
