"""The claims page, as Markdown."""

from collections.abc import Iterator, Sequence

import pandas as pd

from pcnum.experiments.claim import NOT_RUN, VERDICTS, Cells, Claim, Experiment, Report, marked
from pcnum.experiments.noflo import claims as noflo
from pcnum.experiments.profiles import jobs
from pcnum.experiments.sweep import unfinished
from pcnum.experiments.tdi import claims as tdi
from pcnum.io.files import StrPath

TITLE = "# Claims"


def reports(results: StrPath) -> list[Report]:
    """What a folder of results says of each paper."""
    return [noflo.report(results), tdi.report(results)]


def page(results: StrPath) -> str:
    """The claims page for a folder of results."""
    return page_of(reports(results), results)


def page_of(papers: Sequence[Report], results: StrPath) -> str:
    """The claims page, for a caller that has the folder's `reports` already."""
    return "\n\n".join(part for part in _parts(papers, _progress(results)) if part) + "\n"


def _parts(papers: Sequence[Report], progress: str) -> Iterator[str]:
    yield TITLE
    yield (
        "A claim is something that a paper's authors wrote, with its place in the paper. "
        "[Our own experiments](#our-own-experiments) come last, and get no verdict."
    )
    yield f"`pcnum claims` writes this page from the recorded results. {progress}"
    yield "## The main claims"
    for paper in papers:
        yield f"**[{paper.title}](#{paper.title.lower().replace(' ', '-')})**"
        yield _claims([claim for claim in paper.claims if claim.main])
    yield "### What the verdicts mean"
    yield _markdown(pd.DataFrame({"Verdict": map(marked, VERDICTS), "Meaning": VERDICTS.values()}))
    for paper in papers:
        yield from (f"## {paper.title}", paper.introduction, "### Its other claims")
        yield _claims([claim for claim in paper.claims if not claim.main])
        yield from (_cells(cells) for cells in paper.tables if not cells.own)
    yield "## Our own experiments"
    for paper in papers:
        if paper.experiments:
            yield f"### Around {paper.title[0].lower()}{paper.title[1:]}"
            yield _experiments(paper.experiments)
        yield from (_cells(cells) for cells in paper.tables if cells.own)


def _progress(results: StrPath) -> str:
    planned = jobs("full")
    left = pd.Series([job.table for job in unfinished(planned, results)]).value_counts(sort=False)
    if left.empty:
        return f"All {len(planned)} jobs of the `full` profile have run."
    kinds = ", ".join(f"{count} in `{name}`" for name, count in left.items())
    return f"Of the {len(planned)} jobs of the `full` profile, {left.sum()} have not run: {kinds}."


def _claims(claims: Sequence[Claim]) -> str:
    rows = [(c.place, c.claim, c.paper, c.ours or NOT_RUN, marked(c.verdict), _link(c.notebook)) for c in claims]
    return _markdown(pd.DataFrame(rows, columns=["Where", "Claim", "The paper's", "Ours", "Verdict", "Notebook"]))


def _experiments(experiments: Sequence[Experiment]) -> str:
    rows = [(experiment.question, experiment.ours, _link(experiment.notebook)) for experiment in experiments]
    return _markdown(pd.DataFrame(rows, columns=["Question", "What we found", "Notebook"]))


def _link(notebook: str) -> str:
    return f"[{notebook[:2]}](../notebooks/{notebook}.ipynb)"


def _cells(cells: Cells) -> str:
    return "\n\n".join(part for part in (f"### {cells.title}", cells.caption, _markdown(cells.table)) if part)


def _markdown(table: pd.DataFrame) -> str:
    if table.empty:
        return "None has run."
    rows = [list(table.columns), ["---"] * len(table.columns), *table.to_numpy(object).tolist()]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|").replace("<", "&lt;") for cell in row) + " |" for row in rows
    )
