"""The page that sets the papers' claims beside a folder of results."""

import re

import pandas as pd

from pcnum.circuit.files import StrPath
from pcnum.experiments.catalog import EXPERIMENTS
from pcnum.experiments.experiment import Results
from pcnum.experiments.profiles import jobs
from pcnum.experiments.sweep import unfinished

_PAGE = """\
# Claims

Each row is something that a paper's authors wrote, beside what we found. The notebook's last cell has the detail, and
[the papers' page](papers.md) has the methods. `pcnum claims` writes this page from the results, which hold {done} of
the {planned} jobs of the profile `full`.

{table}

*Partly* means the same direction at a smaller size, or in some cases only. *Inconclusive* means that our runs cannot
decide it. *Not reproduced* means the opposite, or no effect where theirs would have been plain to see.
*Not run* means that no run has the paper's conditions.
"""


def claims_page(results: StrPath) -> str:
    """The claims page for a folder of results."""
    rows = [
        {
            "Claim": _text(f"{claim.place}: {claim.claim}"),
            "The paper's": _text(claim.paper),
            "Ours": _text(claim.ours),
            "Verdict": f"**{claim.verdict}**",
            "Notebook": f"[{experiment.notebook[:2]}](../notebooks/{experiment.notebook}.ipynb)",
        }
        for experiment in EXPERIMENTS.values()
        for claim in experiment.claims(Results(results))
    ]
    table = pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True)
    table = re.sub(r"([ -])\1{3,}", r"\1", table)  # columns that are padded to their longest sentence do not read
    # A job that measures time is done once either device has run it.
    planned = list(zip(jobs("full", "cpu"), jobs("full", "cuda"), strict=True))
    missing = set(unfinished([job for pair in planned for job in pair], results))
    return _PAGE.format(table=table, done=sum(not set(pair) <= missing for pair in planned), planned=len(planned))


def _text(words: str) -> str:
    """Plain text as a cell of a Markdown table."""
    return re.sub(r"[\\|<&*_`$\[\]]", r"\\\g<0>", " ".join(words.split()))
