"""index.html: the findings, claims, figures and notebooks in one file, which loads nothing and runs no script."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import jinja2
from bs4 import BeautifulSoup
from nbconvert import HTMLExporter
from nbconvert.filters import markdown2html_mistune
from pygments.formatters import HtmlFormatter

from pcnum.circuit.hardware import describe
from pcnum.experiments.claim import NOT_RUN, Claim, Experiment, Report
from pcnum.io.files import atomic
from pcnum.publishing.equations import typeset

_MARK = '<meta name="generator" content="pcnum">'


class Chapter(NamedTuple):
    """A notebook with its outputs, if it ran, and why it has none or too few."""

    name: str
    notebook: Any
    problem: str


def check_replaceable(path: Path) -> None:
    if path.exists() and _MARK.encode() not in path.read_bytes()[:1000]:
        raise ValueError(f"{path} exists and is not pcnum's page, so one will not replace it")


def write_index(
    path: Path,
    claims: str,
    figures: Mapping[str, Path | None],
    chapters: Sequence[Chapter],
    *,
    papers: Sequence[Report] = (),
) -> None:
    """Write the page, which opens with the main claims and experiments of the `papers`.

    `claims` is Markdown, and a figure that is None was not run. A chapter with neither a notebook nor a problem was
    left out of this run, and stays as the page at `path` has it.
    """
    exporter = HTMLExporter(template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True)
    left_out = [chapter.name for chapter in chapters if chapter.notebook is None and not chapter.problem]
    earlier = _earlier_chapters(path, left_out)
    rendered = []
    for name, notebook, problem in chapters:
        if name in left_out:
            rendered.append(earlier.get(name) or {"name": name, "title": name, "problem": "Not run.", "body": ""})
            continue
        body = _fragment(exporter.from_notebook_node(notebook)[0] if notebook else "", "notebooks", name)
        title = body.h1.extract().get_text() if body.h1 else name
        typeset(body)
        hardware = describe("cpu").partition(",")[0]  # the kernel had only its share of the threads
        rendered.append({"name": name, "title": title, "problem": problem, "body": body, "hardware": hardware})
    pictures = {name: _picture(name, file) for name, file in figures.items()}
    findings = {paper.title: _findings(paper, pictures) for paper in papers}
    template = jinja2.Template(Path(__file__).with_name("index.html.j2").read_text(encoding="utf-8"), autoescape=True)
    html = template.render(
        mark=_MARK,
        findings=findings,
        claims=_fragment(markdown2html_mistune(claims), "docs", "claims"),
        figures=pictures.values(),
        chapters=rendered,
        highlighting=HtmlFormatter().get_style_defs(".highlight"),
    )
    with atomic(path) as temporary:
        temporary.write_text(html, encoding="utf-8")


def _picture(name: str, file: Path | None) -> dict[str, str]:
    if file is None:
        return {"name": name, "missing": NOT_RUN}
    if not file.exists():
        return {"name": name, "missing": "not drawn yet; `pcnum reproduce` without --only draws it"}
    return {"name": name, "png": base64.b64encode(file.read_bytes()).decode()}


def _findings(paper: Report, pictures: dict[str, dict[str, str]]) -> list[dict[str, Any]]:
    """The paper's main claims and experiments. Each takes its figure out of `pictures`, so none is shown twice."""
    found = []
    items: list[Claim | Experiment] = [*paper.claims, *paper.experiments]
    for item in items:
        if not item.main:
            continue
        if isinstance(item, Claim):
            texts = {"words": item.claim, "theirs": item.paper, "verdict": item.verdict, "place": item.place}
        else:
            texts = {"words": item.question, "theirs": "", "verdict": "", "place": ""}
        texts["ours"] = item.ours or NOT_RUN
        row: dict[str, Any] = texts | {part: _inline(texts[part]) for part in ("words", "theirs", "ours")}
        found.append(row | {"notebook": item.notebook, "picture": pictures.pop(item.figure, None)})
    return found


def _inline(markdown: str) -> str:
    """A cell of the claims page as HTML. As there, a "<" in it stays text."""
    soup = _fragment(markdown2html_mistune(markdown.replace("<", "&lt;")), "docs", "claims")
    return (soup.p or soup).decode_contents()


def _earlier_chapters(path: Path, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Those of these chapters that the page already has."""
    if not names or not path.exists():
        return {}
    found = {}
    for section in BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser").select("body > section"):
        name, problem = str(section.get("id")), section.select_one(":scope > p.problem")
        if name in names and section.h1:
            title, trouble = section.h1.get_text(), problem.get_text() if problem else ""
            found[name] = {"name": name, "title": title, "problem": trouble, "section": str(section)}
    return found


def _fragment(html: str, folder: str, name: str) -> BeautifulSoup:
    """Part of the page, with links that lead from it as they did from `folder`, and ids of its own."""
    soup = BeautifulSoup(html, "html.parser")
    for tag in soup.select("a.anchor-link, script, style, meta, base"):
        tag.decompose()
    for tag in soup.select("[id]"):
        tag["id"] = f"{name}-{tag['id']}".lower()
    for link in soup.select("a[href]"):
        target, _, place = str(link["href"]).partition("#")
        if re.match(r"\w+:", target):
            continue
        file = PurePosixPath(target[3:] if target.startswith("../") else f"{folder}/{target}")
        if not target:
            link["href"] = f"#{name}-{place}".lower()
        elif file.suffix in (".ipynb", ".png") or file.name == "claims.md":
            link["href"] = f"#{file.stem}"
        else:
            link["href"] = f"{file}#{place}".rstrip("#")
    return soup
