"""The commands that reproduce the two papers."""

import shlex
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pcnum
from pcnum.circuit.files import atomic
from pcnum.cli.options import Device, Overwrite, Quiet, check_outputs, is_claims_page, is_figure
from pcnum.experiments.recorded import RESULTS, copy_out, results_in

Results = Annotated[Path | None, Option(help="The folder of result tables: data/results, or else the recorded ones.")]
_TABLES = (
    "The NoFlo paper's Figure 3 is timing, its Tables 2 to 6 are density, and its Figure 4 is ablation. "
    "The TDI paper's Figures 1 and 3 are detection, and its Figure 4 is rotation."
)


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
    overwrite: Overwrite = False,
) -> None:
    """Run the notebooks, redraw the figures, and write index.html. It needs no network."""
    from pcnum.publishing.reproduce import reproduce

    if not only:
        _check_figures(folder / "figures", overwrite)
    for line in reproduce(folder, only or ()):
        print(line, flush=True)


def sweep(
    profile: Annotated[str, Argument(help="quick, full or paper.")],
    results: Annotated[
        Path | None,
        Option(help="The tables' folder: data/results, or build/results for quick, or a new one for changed settings."),
    ] = None,
    work: Annotated[Path, Option(help="The folder for checkpoints and trained circuits.")] = Path("build/runs"),
    study: Annotated[str | None, Option(help="Only one study's jobs: precision, noflo, tdi, wild or bits.")] = None,
    table: Annotated[
        list[str] | None, Option(help=f"Only the jobs for this table; repeat it for several. {_TABLES}")
    ] = None,
    dataset: Annotated[list[str] | None, Option(help="Only the jobs on this data set; repeat it for several.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate the time of what is left, and record nothing.")
    ] = False,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address, whose workers then do the jobs.")] = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    train_on: Annotated[str | None, Option(help="Change the data set, to mnist for example.")] = None,
    tree: Annotated[str | None, Option(help="NoFlo: change the tree to neighbor, cross or halves.")] = None,
    components: Annotated[
        list[int] | None, Option("--components", "-C", help="NoFlo: change C; repeat it for several.")
    ] = None,
    start: Annotated[str | None, Option(help="NoFlo: start the logits normal or uniform.")] = None,
    lr: Annotated[float | None, Option(help="NoFlo: change Adam's learning rate.")] = None,
    p: Annotated[float | None, Option("--p", "-p", help="TDI: change the dropout rate, in training too.")] = None,
    sums: Annotated[int | None, Option(help="TDI: change the number of sums and leaves in a region.")] = None,
    recipe: Annotated[str | None, Option(help="TDI: change how the classifier is trained, to ours or tdi say.")] = None,
    epochs: Annotated[int | None, Option(help="Change the largest number of epochs.")] = None,
    seed: Annotated[list[int] | None, Option(help="Change the seed; repeat it for several.")] = None,
) -> None:
    """Run the papers' experiments that are not yet in the results. If killed, the same command goes on.

    The options from --train-on onwards change the jobs' settings. Such results get a folder of their own.
    This gives the NoFlo paper's Figure 4 at C = 8 on the bundled sample, and says how to draw it:

        pcnum sweep quick --table ablation --components 8
    """
    from pcnum.experiments import profiles, sweep

    given: dict[str, list[Any]] = {"train-on": [train_on], "tree": [tree], "components": components or []}
    given.update(start=[start], lr=[lr], p=[p], sums=[sums], recipe=[recipe], epochs=[epochs], seed=seed or [])
    changed = profiles.checked(given)
    label = "-".join(str(word) for name, values in changed.items() for word in (name, *values))
    results = _sweeps_folder(results, profile, label)
    hardware = pcnum.describe("cpu" if scheduler and not dry_run else device)  # only the workers need the device
    planned = profiles.select(profile, device, study=study, tables=table or (), datasets=dataset or ())
    if changed:
        chosen, planned = planned, profiles.vary(planned, changed)
        if untouched := [name for name in _tables(chosen) if name not in _tables(planned)]:
            print(f"Left out, since the changes do not apply to them: {', '.join(untouched)}.")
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

        possible, performed = todo, sweep_on_cluster(todo, results, place, scheduler)  # the workers find the data
    else:
        possible, reasons = profiles.with_data(todo)
        for reason in reasons:
            print(reason, file=sys.stderr)
        performed = sweep.sweep(possible, results, place)
    elsewhere = len(possible) - len(performed)
    print(f"Performed {len(performed):,}." + (f" Other processes took {elsewhere:,}." if elsewhere else ""))
    if len(possible) < len(todo):
        raise FileNotFoundError(f"{len(todo) - len(possible):,} jobs were not run, for want of their data")
    options = [] if results == RESULTS else ["--results", str(results), "--out", str(results / "figures")]
    print(f"To draw the figures: {shlex.join(['pcnum', 'figures', *options])}")


def _tables(jobs: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(job.table for job in jobs))


def _sweeps_folder(given: Path | None, profile: str, changes: str) -> Path:
    """Where a sweep's tables go. Only a profile as it stands may add to the recorded ones, and `quick` may not."""
    if not changes and profile != "quick":
        return given or RESULTS
    folder = given or Path("build") / (f"{profile}-{changes}" if changes else "results")
    real = folder.resolve()
    if real == RESULTS.resolve() or real.parts[-2:] == RESULTS.parts:
        run = "a run with changed settings" if changes else "a quick run"
        raise ValueError(f"{folder} holds the recorded results, which {run} never changes; give another folder")
    return folder


def figures(
    results: Results = None,
    out: Annotated[Path | None, Option(help="The folder: figures, or build/figures for other results.")] = None,
    only: Annotated[list[str] | None, Option(help="Only the figure of this name; repeat it for several.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Redraw the figures from the results, as PNG and as PDF at their printed size, and write their tables as LaTeX."""
    from pcnum.publishing.gallery import redraw

    results = results or results_in(".")
    recorded = results.resolve() == results_in(".").resolve()
    out = out or Path("figures" if recorded else "build/figures")
    _check_figures(out, overwrite, only or ())
    missing = []
    for name, drawn in redraw(results, out, only or ()):
        if drawn:
            print(f"Wrote {out / name}.png and .pdf")
        else:
            missing.append(name)
    if missing and only:
        raise ValueError(f"{results} lacks the runs of {', '.join(missing)}")
    if missing:
        print(textwrap.fill(f"Not run, and so left out: {', '.join(missing)}.", 100, break_on_hyphens=False))


def _check_figures(folder: Path, overwrite: bool, only: Sequence[str] = ()) -> None:
    from pcnum.publishing.gallery import LATEX_HEADER, files

    def is_ours(file: Path) -> bool:
        return is_figure(file) or file.read_bytes().startswith(LATEX_HEADER.strip().encode())

    check_outputs(*((file, is_ours) for file in files(folder, only)), overwrite=overwrite)


def claims(
    results: Results = None,
    out: Annotated[Path | None, Option(help="A Markdown file to write.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Set each claim of the two papers beside the results."""
    from pcnum.publishing.claims import claims_page

    check_outputs((out, is_claims_page), overwrite=overwrite)
    results = results or results_in(".")
    if not results.is_dir():
        raise FileNotFoundError(f"there is no folder of results at {results}")
    if out is None:
        print(claims_page(results), end="")
        return
    with atomic(out) as temporary:
        temporary.write_text(claims_page(results), encoding="utf-8")
