"""index.html: the claims, the figures and the notebooks in one file, which loads nothing and runs no script."""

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
from pcnum.io.files import atomic

_MARK = '<meta name="generator" content="pcnum">'


class Chapter(NamedTuple):
    """A notebook with its outputs, if it ran, and why it has none or too few."""

    name: str
    notebook: Any
    problem: str


def check_replaceable(path: Path) -> None:
    if path.exists() and _MARK.encode() not in path.read_bytes()[:1000]:
        raise ValueError(f"{path} exists and is not pcnum's page, so one will not replace it")


def write_index(path: Path, claims: str, figures: Mapping[str, Path | None], chapters: Sequence[Chapter]) -> None:
    """`claims` is Markdown, and a figure that is None was not run."""
    exporter = HTMLExporter(template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True)
    rendered = []
    for name, notebook, problem in chapters:
        body = _fragment(exporter.from_notebook_node(notebook)[0] if notebook else "", "notebooks", name)
        title = body.h1.extract().get_text() if body.h1 else name
        rendered.append({"name": name, "title": title, "problem": problem, "body": body})
    pictures = {name: base64.b64encode(file.read_bytes()).decode() if file else None for name, file in figures.items()}
    template = jinja2.Template(Path(__file__).with_name("index.html.j2").read_text(encoding="utf-8"), autoescape=True)
    html = template.render(
        mark=_MARK,
        claims=_fragment(markdown2html_mistune(claims), "docs", "claims"),
        figures=pictures,
        chapters=rendered,
        hardware=describe("cpu"),
        highlighting=HtmlFormatter().get_style_defs(".highlight"),
    )
    with atomic(path) as temporary:
        temporary.write_text(html, encoding="utf-8")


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
