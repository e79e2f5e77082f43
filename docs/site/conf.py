"""Sphinx's settings. `pcnum reproduce` gathers the sources, and puts this folder's files at their top."""

from importlib.util import find_spec
from pathlib import Path

from sphinx.application import Sphinx

project = html_title = "pcnum"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["findings.md"]  # index.md includes it
smartquotes = False  # they would turn --only into a dash and a word

nb_execution_mode = "off"  # pcnum has run them
nb_render_markdown_format = "myst"  # so that an output may hold tables and equations
myst_enable_extensions = ["amsmath", "colon_fence", "dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 4  # as a git host names them
suppress_warnings = ["myst.header"]  # Jupyter lets headings skip a level
myst_html_meta = {
    "generator": "pcnum",  # by which a later run knows that it may replace the site
    "http-equiv=Content-Security-Policy": "default-src 'self' file: data: 'unsafe-inline'",  # nothing from a network
}

default_role = "literal"  # docstrings put code in single backticks
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
add_module_names = False  # the headings give each module's public name
toc_object_entries_show_parents = "hide"

# Of MathJax's 24 MB, this one file needs no other, and no font, which a browser may refuse to load from file://.
mathjax_path = "tex-svg-full.js"
_mathjax = Path(find_spec("sphinx-mathjax-offline").origin).parent / "static" / "mathjax" / mathjax_path

html_theme = "furo"
html_static_path = ["site.css", str(_mathjax)]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_use_index = html_domain_indices = False
html_show_search_summary = False  # it fetches each page, which a browser refuses from file://


def setup(app: Sphinx) -> None:
    def skip_named_tuples_fields(app: Sphinx, what: str, name: str, member: object, skip: bool, _: object) -> bool:
        return skip or str(member.__doc__).startswith("Alias for field number")

    app.connect("autodoc-skip-member", skip_named_tuples_fields)
