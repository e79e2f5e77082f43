"""What the TDI paper's authors wrote, beside the results. Our own experiments are in `questions.py`."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from pcnum.experiments.claim import (
    INCONCLUSIVE,
    NOT_REPRODUCED,
    PARTLY,
    REPRODUCED,
    Cells,
    Claim,
    ReadTable,
    Report,
    effect_verdict,
    gather,
    judge,
    overall,
    power_verdict,
    select,
    span,
)
from pcnum.experiments.tdi import questions
from pcnum.experiments.tdi.questions import OUTLIERS, SHIFT, WORKINGS
from pcnum.experiments.tdi.run import MONTE_CARLO, PLAIN, TDI
from pcnum.experiments.tdi.tables import (
    AT_THEIR_SIZE,
    NO_DROPOUT,
    SLIDES,
    accuracy_table,
    by_training,
    detection_scores,
    first_seed,
    rotation_scores,
    slides_table,
    svhn_areas,
    training_names,
)
from pcnum.io.files import StrPath

LEARNED = 0.9  # the accuracy on MNIST below which a circuit cannot stand for the paper's
_FIGURE_3_GAIN = (28.7 + 21.8) - (13.2 + 10.2)  # the paper's two errors for the plain circuit, less those for TDI
_INTRODUCTION = f"""\
[tdi.md](tdi.md) has the method. “The paper” is *Probabilistic Circuits That Know What They Don't Know* (Ventola,
Braun, Yu, Mundt and Kersting, UAI 2023). Its Figure 4 is on MNIST, as ours is. **Its Figures 1 and 3 and its Table 1
are on SVHN, which we have not run.** We repeat them on MNIST, against Fashion-MNIST, KMNIST and EMNIST's letters. That
says whether the effect appears there too, and can neither confirm nor refute a number on SVHN. A range spans the sets
of outliers.

As in the authors' code, TDI on a circuit that was trained with dropout is set against a plain circuit that was trained
without. The verdict comes from the first of their recipe, their public script and our recipe that has the runs and at
least {LEARNED:.0%} accuracy, all at their size. A difference between two circuits counts only if it exceeds the range
over our recipe's seeds.

These readings are ours, and to miss one of them is “partly”. “Overconfident” is an area below 50. “Competitive” is
nine tenths of Monte Carlo's area. A “much larger” entropy is half as large again. Their accuracy is reached at 96%.
Accuracy is “retained” within one point, and partly so if only the training with dropout has cost more."""

Curves = dict[str, pd.DataFrame]
"""The rows of one way of training, by their name in `CURVES`."""


def report(results: StrPath) -> Report:
    """All that the claims page says of the TDI paper."""
    return gather(results, [*_SECTIONS, *questions.SECTIONS], "The TDI paper", _INTRODUCTION)


def claims(results: StrPath) -> pd.DataFrame:
    """One row for each claim of the paper, as `judge` gives it."""
    return judge(results, _SECTIONS)


def _moments(read: ReadTable) -> Iterator[Claim]:
    words = "One pass gives dropout's mean and variance in closed form"
    claim = Claim(words, "exact", WORKINGS, place="§3.2", main=True, figure="tdi-convergence")
    runs = select(read("convergence"), "masks == 'edge' and passes == passes.max()")
    if len(runs):
        last = runs.iloc[0]
        ours = f"{last['passes']:,} sampled passes give {last['mean']:.3f} and {last['variance']:.3f} times them"
        close = max(abs(last["mean"] - 1), abs(last["variance"] - 1)) < 0.05
        claim = claim.found(ours, REPRODUCED if close else INCONCLUSIVE)  # a sampled variance converges slowly
    yield claim


def _covariances(read: ReadTable) -> Iterator[Claim]:
    bounds = Claim("Cauchy-Schwarz bounds enclose the covariances", "no number", WORKINGS, place="§3.2.3 b")
    table = read("bounds")
    if len(table):
        medians = table.pivot_table("relative_variance", ["layer", "masks"], "covariance")
        ratios = medians.div(medians["exact"], axis=0)
        heads = ratios.loc[table["layer"].max()]  # a row for each kind of mask
        ours = "at the heads they give {lower:.2g} and {upper:.3g} times the variance".format_map(heads.loc["edge"])
        bounds = bounds.found(ours, ratios["lower"].round(9).max() <= 1 <= ratios["upper"].round(9).min())
    copies = Claim("Ignoring covariances equals copying the shared nodes", "exact", WORKINGS, place="§3.2.3 c")
    table = read("copies")
    if len(table):
        variances = table.pivot_table("relative_variance", ["sums", "p", "seed"], ["graph", "covariance"])
        off = (variances["shared", "ignored"] / variances["copied", "exact"] - 1).abs().max()
        copies = copies.found(f"the two variances differ by {off:.0e} of their size", off < 1e-12)
    yield from (bounds, copies)


def _cost(read: ReadTable) -> Iterator[Claim]:
    saving = Claim("TDI is more efficient than Monte Carlo dropout", "1 pass for 100", WORKINGS, place="Table 1")
    linear = Claim("With covariances ignored, the cost is linear", "no number", WORKINGS, place="§3.2.6")
    square = Claim("With covariances, the cost is at most quadratic", "no number", WORKINGS, place="§3.2.6")
    table = select(read("dropout-speed"), "device == device.iloc[-1]")
    if len(table):
        speedups, times = (table.pivot_table(column, "sums", "contestant") for column in ("speedup", "value"))
        ours = f"{span(speedups['ignored'], '.0f')} times as fast, with covariances ignored"
        saving = saving.found(ours, overall(effect_verdict(speedup - 1) for speedup in speedups["ignored"]))
        if len(times) > 1:
            ignored, exact = (np.polyfit(3 * np.log(times.index), np.log(times[n]), 1)[0] for n in ("ignored", "exact"))
            form = f"over {span(times.index.to_series(), 'd')} sums, time goes with the edges to the power {{:.2f}}"
            linear = linear.found(form.format(ignored), power_verdict(ignored))
            square = square.found(form.format(exact), power_verdict(exact, 1.5, 0.75))  # from linear to quadratic
    yield from (saving, linear, square)


def _accuracy(read: ReadTable) -> Iterator[Claim | Cells]:
    claim = Claim(
        "Their recipe classifies MNIST well", "a curve; about 97% on their poster", OUTLIERS, place="Figure 4"
    )
    table = select(read("classifiers"), AT_THEIR_SIZE)
    runs = select(first_seed(table), "train_p > 0")
    if len(runs):
        accuracies = zip(training_names(runs), runs["test_accuracy"], strict=True)
        ours = "; ".join(f"{name}: {accuracy:.1%}" for name, accuracy in sorted(accuracies, reverse=True)).capitalize()
        theirs = runs.query("recipe == 'tdi'")["test_accuracy"]
        claim = claim.found(ours, overall(REPRODUCED if accuracy >= 0.96 else PARTLY for accuracy in theirs))
    yield claim
    yield Cells("The classifiers at their size", "Each is scored on MNIST's whole test set.", accuracy_table(table))


def _judged(
    claim: Claim, table: pd.DataFrame, needs: list[str], evidence: Callable[[Curves], tuple[str, str]]
) -> Claim:
    """The claim with the `evidence` of each training that has the curves that it `needs`, and the deciding verdict."""
    if table.empty:
        return claim
    index = "degrees" if "degrees" in table else "outliers"
    texts, verdicts = [], []
    for training, runs in by_training(first_seed(table)).groupby("training", sort=False):
        curves = {str(name): rows.groupby(index).last() for name, rows in runs.groupby("curve")}
        if not set(needs) <= set(curves):
            continue
        shared = [case for case in curves[needs[0]].index if all(case in curves[name].index for name in needs)]
        if not shared:
            continue
        text, verdict = evidence({name: curves[name].loc[shared] for name in needs})
        accuracy = min(curves[name]["accuracy"].max() for name in needs)
        if accuracy >= LEARNED:
            verdicts.append(verdict)
        else:
            text += f", at only {accuracy:.0%} accuracy"
        texts.append(f"{str(training).partition(',')[0].capitalize()}: {text}")
    return claim.found(". ".join(texts), verdicts[0] if verdicts else INCONCLUSIVE) if texts else claim


def _seeds_range(table: pd.DataFrame, column: str, by: str) -> pd.Series:
    """How far the seeds alone move TDI's `column` under our recipe, for each value of `by`. NaN with only one seed."""
    runs = table.query("recipe == 'ours' and train_p > 0 and p == train_p and method == 'TDI'").groupby(by)
    spread = (runs[column].max() - runs[column].min()).where(runs["seed"].nunique() > 1)
    return spread.reindex(sorted(table[by].unique()))


def _outliers(read: ReadTable) -> Iterator[Claim | Cells]:
    table, theirs = select(read("detection"), f"{AT_THEIR_SIZE} and standardised == 'own'"), SLIDES.transpose()

    def rises(column: str, curves: Curves, enough: float = 0.0) -> list[str]:
        """For each set of outliers, the verdict on TDI's `column` being larger than the plain circuit's."""
        gain, spread = curves[TDI][column] - curves[NO_DROPOUT][column], _seeds_range(table, column, "outliers")
        return [effect_verdict(gain[name], spread[name], enough=enough) for name in gain.index]

    def overconfident(curves: Curves) -> tuple[str, str]:
        area = curves[NO_DROPOUT]["area_out"]
        return f"an area of {span(area, '.1f')}", overall(REPRODUCED if value < 50 else PARTLY for value in area)

    def doubled(curves: Curves) -> tuple[str, str]:
        plain, tdi = curves[NO_DROPOUT]["area_out"], curves[TDI]["area_out"]
        spread = _seeds_range(table, "area_out", "outliers")
        verdicts = (effect_verdict(tdi[name] - plain[name], spread[name], enough=plain[name]) for name in plain.index)
        return f"{span(tdi / plain, '.2f')} times", overall(verdicts)

    def balanced(curves: Curves) -> tuple[str, str]:
        plain, tdi = curves[NO_DROPOUT], curves[TDI]
        gain = tdi["best_difference"] - plain["best_difference"]
        thresholds = f"{span(tdi['best_threshold'], '.2g')} against {span(plain['best_threshold'], '.2g')}"
        text = f"the peak moves by {span(gain, '+.1f')} points, and lies at {thresholds}"
        verdicts = rises("best_difference", curves, enough=_FIGURE_3_GAIN) + rises("best_threshold", curves)
        return text, overall(verdicts)

    def competitive(curves: Curves) -> tuple[str, str]:
        share = curves[TDI]["area_out"] / curves[MONTE_CARLO]["area_out"]
        return span(share, ".0%"), overall(REPRODUCED if value >= 0.9 else PARTLY for value in share)

    def unsure(curves: Curves) -> tuple[str, str]:
        known, unknown = curves[TDI]["deviation_in"], curves[TDI]["deviation_out"]
        text = f"a median of {span(unknown, '.2g')}, against {span(known, '.2g')}"
        return text, overall(map(effect_verdict, unknown - known))

    words, paper = "Plain circuits are overconfident on outliers", f"on SVHN, an area of {span(theirs[PLAIN], '.1f')}"
    claim = Claim(words, paper, OUTLIERS, place="§1, Figure 1", main=True, figure="tdi-figure-1")
    yield _judged(claim, table, [NO_DROPOUT], overconfident)
    words = "TDI more than doubles the area under the share of outliers flagged (tried on MNIST)"
    paper = f"on SVHN, {span(theirs[TDI] / theirs[PLAIN], '.1f')} times"
    claim = Claim(words, paper, OUTLIERS, place="§4.1, Table 1", main=True, figure="tdi-figure-1")
    yield _judged(claim, table, [NO_DROPOUT, TDI], doubled)
    words = "TDI separates outliers from inliers with fewer errors, at a higher threshold (tried on MNIST)"
    paper = f"on SVHN against LSUN, {_FIGURE_3_GAIN:+.1f} points, at 0.6 against 0.05"
    claim = Claim(words, paper, OUTLIERS, place="§4.1, Figure 3", main=True, figure="tdi-figure-3")
    yield _judged(claim, table, [NO_DROPOUT, TDI], balanced)
    words = "TDI is competitive with Monte Carlo dropout (tried on MNIST)"
    paper = f"on SVHN, {span(theirs[TDI] / theirs[MONTE_CARLO], '.0%')} of its area"
    yield _judged(Claim(words, paper, OUTLIERS, place="Table 1"), table, [TDI, MONTE_CARLO], competitive)
    words = "The posterior's deviation is larger on outliers (tried on MNIST)"
    yield _judged(Claim(words, "histograms, on SVHN", OUTLIERS, place="Supplement D"), table, [TDI], unsure)
    caption = (
        "Each set of outliers is standardised by its own statistics, as in the authors' code. The last three methods "
        "share one circuit, which was trained with dropout. Two numbers are for inliers / outliers. The best threshold "
        "is where Figure 3 peaks, and the errors are the inliers that it flags and the outliers that it misses."
    )
    yield Cells("Figures 1 and 3, on MNIST", caption, detection_scores(first_seed(table)))


def _rotation(read: ReadTable) -> Iterator[Claim | Cells]:
    table = select(read("rotation"), AT_THEIR_SIZE)

    def larger(curves: Curves) -> tuple[str, str]:
        plain, tdi = (curves[name]["entropy"].loc[45:].mean() for name in (NO_DROPOUT, TDI))
        spread = _seeds_range(table, "entropy", "degrees").loc[45:].mean()
        text = f"from 45° to 90°, {tdi:.3f} nats against {plain:.3f}"
        return text, effect_verdict(tdi - plain, spread, enough=plain / 2)

    def retained(curves: Curves) -> tuple[str, str]:
        twin, same, tdi = (curves[name]["accuracy"].mean() for name in (NO_DROPOUT, PLAIN, TDI))
        text = f"{tdi:.1%} over all angles, against {twin:.1%}, or {same:.1%} for the same circuit's plain pass"
        if tdi - twin >= -0.01:
            return text, REPRODUCED
        verdict = effect_verdict(tdi - twin, _seeds_range(table, "accuracy", "degrees").mean())
        lost_in_training = verdict == NOT_REPRODUCED and tdi - same >= -0.01
        return text, PARTLY if lost_in_training else verdict

    def rises(curves: Curves) -> tuple[str, str]:
        printed, coded = (curves[TDI][column] for column in ("deviation", "deviation_in_their_code"))
        texts = [f"from {values.iloc[0]:.2g} up to {values.max():.2g}" for values in (printed, coded)]
        return f"{texts[0]}, or {texts[1]} as in their code", effect_verdict(printed.loc[45:].mean() - printed.iloc[0])

    words = "TDI gives rotated digits a much larger entropy than a plain circuit does"
    claim = Claim(
        words, "a median of up to about 0.2 nats", SHIFT, place="§4.2, Figure 4", main=True, figure="tdi-figure-4"
    )
    yield _judged(claim, table, [NO_DROPOUT, TDI], larger)
    claim = Claim("TDI retains the accuracy under rotation", "curves", SHIFT, place="§4.2, Figure 4")
    yield _judged(claim, table, [NO_DROPOUT, PLAIN, TDI], retained)
    claim = Claim(
        "The posterior's deviation grows with the rotation", "up to about 0.06", SHIFT, place="§4.2, Figure 4"
    )
    yield _judged(claim, table, [TDI], rises)
    caption = "Each cell has the values at 0°, 45° and 90°. Entropies and deviations are medians over the test images."
    yield Cells("Figure 4", caption, rotation_scores(first_seed(table)))


def _svhn(read: ReadTable) -> Iterator[Claim | Cells]:
    claim = Claim("On SVHN, TDI more than doubles the area", "in the table below", OUTLIERS, place="Table 1")
    areas = svhn_areas(read("outliers"))
    ratios = (areas.T[TDI] / areas.T[PLAIN]).dropna()
    if len(ratios):
        ours = f"{span(ratios, '.2f')} times, on {len(ratios)} of the {areas.shape[1]} sets"
        claim = claim.found(ours, overall(effect_verdict(ratio - 1, enough=1) for ratio in ratios))
    yield claim
    words = "Under 15 corruptions of SVHN, TDI's entropy rises with the severity, and its accuracy is equal or higher"
    yield Claim(words, "curves", SHIFT, place="§4.3, Figure 5")
    caption = (
        "The area on outliers, for a circuit trained on SVHN. `pcnum sweep paper --dataset svhn` fills it in, given "
        "[the files](data.md#photos). The paper's rows for an MLP and for LeNet are left out."
    )
    cells = slides_table(read("outliers")).rename(columns=lambda name: name.replace("slides'", "paper's"))
    yield Cells("Table 1", caption, cells)


_SECTIONS = (_moments, _covariances, _cost, _accuracy, _outliers, _rotation, _svhn)
