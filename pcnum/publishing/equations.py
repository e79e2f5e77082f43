"""A notebook's equations as pictures, since index.html runs no script. matplotlib typesets them."""

import base64
import io
import re
from functools import cache

from bs4 import BeautifulSoup, Tag
from matplotlib import mathtext, rc_context
from matplotlib.font_manager import FontProperties

_EQUATION = re.compile(r"(\$\$.+?\$\$|\$.+?\$)", re.DOTALL)
_POINTS = 12  # in an em of the page
_SPELLINGS = {  # LaTeX that matplotlib lacks, and what it takes instead
    r"\\(begin|end)\{(aligned|gathered|split)\}|&|\\(display|text)style|\\[bB]igg?[lr]?(?![a-zA-Z])": "",
    r"\\([lg]e|ne)(?![a-zA-Z])": r"\\\1q",
    r"\\tfrac": r"\\frac",
    r"\\frac\s*(\w)\s*(\w)": r"\\frac{\1}{\2}",
    r"\\(mathbb|mathbf|mathcal|mathrm)\s+(\w)": r"\\\1{\2}",
    r"\\[lr]vert": "|",
    r"\s+": " ",
}


def typeset(soup: BeautifulSoup) -> None:
    """Replace the LaTeX in Markdown cells by pictures. An equation that matplotlib cannot set is shown as code."""
    for cell in soup.select(".text_cell_render"):
        for text in cell.find_all(string=_EQUATION):
            if text.find_parent(["code", "pre"]) is None:
                parts = enumerate(_EQUATION.split(str(text)))
                text.replace_with(*(_equation(soup, part) if number % 2 else part for number, part in parts))


def _equation(soup: BeautifulSoup, source: str) -> Tag:
    displayed = source.startswith("$$")
    whole = soup.new_tag("span", attrs={"class": "displayed" if displayed else "inline"})
    lines = [line for line in re.split(r"\\\\(?:\[\w+\])?", source.strip("$")) if _respell(line)]
    try:
        for line in lines:
            address, depth = _picture(_respell(line.replace(r"\frac", r"\dfrac") if displayed else line))
            style = f"vertical-align: {-depth:.1f}pt"
            whole.append(soup.new_tag("img", attrs={"src": address, "alt": line.strip(), "style": style}))
    except ValueError:
        whole.clear()
        whole.append(soup.new_tag("code", string=source.strip("$")))
    return whole


def _respell(latex: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        latex = re.sub(pattern, replacement, latex)
    return latex.strip()


@cache
def _picture(latex: str) -> tuple[str, float]:
    """An SVG picture as an address, and how many points it reaches below the baseline."""
    file, font = io.BytesIO(), FontProperties(size=_POINTS * 1.1, math_fontfamily="cm")
    with rc_context({"savefig.transparent": True, "svg.fonttype": "path"}):
        depth = mathtext.math_to_image(f"${latex}$", file, font, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}", float(depth)
