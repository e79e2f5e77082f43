"""The commands that reproduce the two papers."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pcnum
from pcnum.cli.options import Device, Quiet
from pcnum.experiments.recorded import RESULTS, results_in
from pcnum.io.files import atomic
from pcnum.publishing.shipping import copy_out

Results = Annotated[Path | None, Option(help="The folder of result tables: data/results, or else the recorded ones.")]


def notebooks(folder: Annotated[Path, Argument(help="Where to put them.")] = Path()) -> None:
    """Copy out the notebooks, the recorded results and the manual. No file that exists is replaced."""
    copied, kept = copy_out(folder)
    for file in kept:
        print(f"Kept your {file}, which differs from this release's.")
    print(f"Copied {len(copied):,} files to {folder}. `pcnum reproduce {folder}` runs the notebooks.")


def reproduce(
    folder: Annotated[Path, Argument(help="A checkout, or what `pcnum notebooks` wrote.")] = Path(),
    only: Annotated[
        list[str] | None, Option(help="Only notebooks whose name begins so; repeat it for several.")
    ] = None,
) -> None:
    """Run the notebooks, redraw the figures, and write index.html. It needs no network."""
    from pcnum.publishing.reproduce import reproduce

    for line in reproduce(folder, only or ()):
        print(line, flush=True)


def sweep(
    profile: Annotated[str, Argument(help="quick, full or paper.")],
    results: Annotated[
        Path | None, Option(help="The tables' folder: data/results, or build/results for quick.")
    ] = None,
    work: Annotated[Path, Option(help="The folder for checkpoints and trained circuits.")] = Path("build/runs"),
    study: Annotated[str | None, Option(help="Only one paper's jobs: noflo or tdi.")] = None,
    table: Annotated[list[str] | None, Option(help="Only the jobs for this table; repeat it for several.")] = None,
    dataset: Annotated[list[str] | None, Option(help="Only the jobs on this data set; repeat it for several.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate the time of what is left, and record nothing.")
    ] = False,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address, whose workers then do the jobs.")] = None,
    device: Device = "cpu",
    quiet: Quiet = False,
) -> None:
    """Run the papers' experiments that are not yet in the results. If killed, the same command goes on."""
    from pcnum.experiments import profiles, sweep

    results = results or Path("build/results" if profile == "quick" else RESULTS)
    if profile == "quick" and results.resolve() in (RESULTS.resolve(), sweep.RECORDED):
        raise ValueError(f"{results} holds the recorded results, which a quick run never changes; give another folder")
    hardware = pcnum.describe("cpu" if scheduler and not dry_run else device)  # only the workers need the device
    planned = profiles.select(profile, device, study=study, tables=table or (), datasets=dataset or ())
    todo = sweep.unfinished(planned, results)
    print(f"{len(todo):,} of {len(planned):,} jobs are not yet in {results}.")
    if dry_run:
        hours = profiles.estimate(todo, device)
        if len(hours):
            print(hours.to_string(index=False, float_format="{:,.2f}".format))
        likely, most = hours["hours"].sum(), hours["hours_at_most"].sum()
        print(f"Training takes about {likely:,.1f} hours, and at most {most:,.1f}, on {hardware}.")
        return
    place = sweep.Place(work, device, progress=not quiet)
    if scheduler:
        from pcnum.experiments.cluster import sweep_on_cluster

        print(f"Performed {len(sweep_on_cluster(todo, results, place, scheduler)):,}.")
        return
    possible, reasons = profiles.with_data(todo)
    for reason in reasons:
        print(reason, file=sys.stderr)
    performed = sweep.sweep(possible, results, place)
    elsewhere = len(possible) - len(performed)
    print(f"Performed {len(performed):,}." + (f" Other processes took {elsewhere:,}." if elsewhere else ""))
    if reasons:
        raise FileNotFoundError(f"{len(todo) - len(possible):,} jobs were not run, for want of their data")


def figures(
    results: Results = None,
    out: Annotated[Path | None, Option(help="The folder: figures, or build/figures for other results.")] = None,
) -> None:
    """Redraw every figure from the results, as PNG and PDF."""
    from pcnum.publishing.gallery import redraw

    results = results or results_in(".")
    recorded = results.resolve() == results_in(".").resolve()
    out = out or Path("figures" if recorded else "build/figures")
    for name, drawn in redraw(results, out):
        print(f"Wrote {out / name}.png and .pdf" if drawn else f"Left out {name}: not run")


def claims(
    results: Results = None, out: Annotated[Path | None, Option(help="A Markdown file to write.")] = None
) -> None:
    """Set each claim of the two papers beside the results."""
    from pcnum.publishing.claims_page import TITLE, page

    results = results or results_in(".")
    if not results.is_dir():
        raise FileNotFoundError(f"there is no folder of results at {results}")
    if out is None:
        print(page(results), end="")
        return
    if out.exists() and not out.read_bytes().startswith(TITLE.encode()):
        raise ValueError(f"{out} exists and is not a claims page, so one will not replace it")
    with atomic(out) as temporary:
        temporary.write_text(page(results), encoding="utf-8")
