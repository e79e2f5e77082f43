"""Data never changes its meaning in silence."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import MASKED

import pcnum
from pcnum import DataWarning

pytestmark = [
    pytest.mark.filterwarnings("error::pcnum.DataWarning"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors"),
]
PETS = pd.DataFrame({"pet": ["cat", "dog", "dog"] * 10, "legs": [4, 3] * 15})
CSV = PETS.to_csv(index=False)


def said(function, *arguments, **options):
    """The result of a call, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **options)
    return result, [str(warning.message) for warning in caught if warning.category is DataWarning]


def counts(data):
    return {(change.kind, change.column): change.number for change in data.changes.fillna("").itertuples()}


def log_p(circuit, x, **options):
    return pcnum.log_likelihood(circuit, x, dtype=torch.float64, **options).tolist()


@pytest.fixture
def csv(tmp_path):
    def write(text):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return tmp_path / "t.csv"

    return write


@pytest.mark.parametrize(
    "text", [CSV, CSV + "\n\n", CSV.replace(",", ", "), CSV.replace("\n", ",\n"), CSV.replace(",", " | ")], ids=range(5)
)
def test_a_clean_table_gives_no_warning(csv, text):
    circuit = pcnum.circuit_for(csv(text), 2)
    for source in (csv(text), PETS, PETS.astype({"legs": float}), PETS.iloc[:, ::-1]):
        assert pcnum.read_data(source, circuit).x.tolist() == [[0 + (n % 3 > 0), 4 - n % 2] for n in range(30)]


def test_missing_cells_are_counted_by_column_in_one_warning(csv):
    frame = pd.DataFrame({"element": ["NA"] * 24 + ["K", "Na"] * 33, "charge": [None, "?", "0"] + ["1"] * 87})
    for source in (frame, csv(frame.to_csv(index=False))):
        data, (message,) = said(pcnum.read_data, source)
        assert "26 cells read as missing: 24 in column 'element' ('NA'); 2 in column 'charge'" in message
        assert counts(data) == {("missing", "element"): 24, ("missing", "charge"): 2}
        circuit = pcnum.circuit_for(data, 2)
        assert said(log_p, circuit, source)[1] == [message]
        assert said(log_p, circuit, data)[1] == []


def test_a_wide_array_gives_one_short_warning_and_every_count():
    array = np.where(np.tri(300) > 0, 1, np.nan)
    data, (message,) = said(pcnum.read_data, array)
    assert "44,850 cells" in message and "and 289 more" in message and len(message) < 500
    assert counts(data) == {("missing", str(column)): column for column in range(1, 300)}


@pytest.mark.parametrize("options", [{}, {"match_case": True}, {"missing": ["nan"]}])
def test_sodium_can_be_a_label_and_stays_one(csv, tmp_path, options):
    file = csv("element,charge\n" + "Na,1\nK,1\nCl,nan\n" * 9)
    data, _ = said(pcnum.read_data, file, **options)
    assert data.columns.labels[0] == ("Cl", "K", "Na") and counts(data) == {("missing", "charge"): 9}
    plain = pcnum.Circuit.random(pcnum.table_tree(2), 2, 3)
    pcnum.fit(plain, data, epochs=1, progress=False, path="plain")
    plain.save(tmp_path / "c")
    again, _ = said(pcnum.read_data, file, pcnum.Circuit.load(tmp_path / "c"))
    assert again.x.tolist() == data.x.tolist() and again.observed.tolist() == data.observed.tolist()


SPELLINGS = {
    "case": ("red", "RED"),
    "inner spaces": ("dark red", "dark  red"),
    "Unicode": ("\u00e9", "e\u0301"),
    "zero": ("1", "01"),
    "point": ("1", "1.0"),
    "exponent": ("1000", "1e3"),
}


@pytest.mark.parametrize("kind", SPELLINGS)
@pytest.mark.parametrize("in_file", [False, True])
def test_merged_spellings_are_counted_in_a_first_and_a_later_table(csv, kind, in_file):
    usual, other = SPELLINGS[kind]

    def read(cells, circuit=None):
        frame = pd.DataFrame({"n": 0, "a": [*cells, "2" if usual.isdigit() else "blue"]})
        return said(pcnum.read_data, csv(frame.to_csv(index=False)) if in_file else frame, circuit)

    first, (message,) = read([usual] * 5 + [other] * 3)
    assert f"3 in column 'a' ({other!r} is read as {usual!r})" in message and len(set(first.x[:8, 1].tolist())) == 1
    later, _ = read([other, usual], pcnum.circuit_for(first, 2))
    assert counts(later) == {("merged", "a"): 1} and later.x[:2, 1].tolist() == first.x[:2, 1].tolist()


def test_true_and_one_are_kept_apart_or_counted():
    mixed = pd.DataFrame({"a": [True, 1, 1, False]})
    assert pcnum.read_data(mixed).frame()["a"].tolist() == ["True", "1", "1", "False"]
    for first, number in ((pd.DataFrame({"a": [True, False]}), 2), (pd.DataFrame({"a": [1, 0]}), 2)):
        later, _ = said(pcnum.read_data, mixed, pcnum.circuit_for(first, 2))
        assert later.x.flatten().tolist() == [1, 1, 1, 0] and counts(later) == {("merged", "a"): number}


@pytest.mark.parametrize(
    "declared", [["01", "1", "001"], ["a", "A", "a "], ["NA", "na", "?"], ["1.0", "1", "True"], [2, 0, 1]]
)
@pytest.mark.parametrize("name", ["a", 0])
def test_declared_categories_stay_apart_through_saving_and_a_second_table(csv, tmp_path, declared, name):
    frame = pd.DataFrame({name: pd.Categorical(declared * 4, declared)})
    plain = pcnum.Circuit.random(pcnum.table_tree(1), 2, 3)
    pcnum.fit(plain, pcnum.read_data(frame), epochs=1, progress=False, path="plain")
    for circuit in (pcnum.circuit_for(frame, 2), plain):
        circuit.save(tmp_path / "c")
        loaded = pcnum.Circuit.load(tmp_path / "c")
        assert loaded.columns.labels == (tuple(map(str, declared)),)
        for source in (frame, frame.astype(object), csv(frame.to_csv(index=False))):
            assert pcnum.read_data(source, loaded, header=1).x.flatten().tolist() == [0, 1, 2] * 4


def test_a_spelling_between_two_declared_categories_is_neither():
    circuit = pcnum.circuit_for(pd.DataFrame({"a": pd.Categorical(["01", "001"])}), 2)
    with pytest.raises(ValueError, match="1 is not one of its labels"):
        pcnum.read_data(pd.DataFrame({"a": [1]}), circuit)
    with pytest.raises(ValueError, match="declares 2 categories that are written '1'"):
        pcnum.read_data(pd.DataFrame({"a": pd.Categorical([1, "1"])}))


def test_columns_that_the_first_release_merged_read_to_the_same_codes():
    circuit = pcnum.Circuit.random(pcnum.table_tree(3), 2, 2)
    circuit.columns = pcnum.Columns(("a", "b", "c"), (("1",), ("Cl", "K"), ("False", "True")), match_case=True)
    frame = pd.DataFrame({"a": pd.Categorical(["01", "1", "001"]), "b": ["Na", "K", "Cl"], "c": [True, 1, False]})
    data, _ = said(pcnum.read_data, frame, circuit)
    assert data.x.tolist() == [[0, 0, 1], [0, 1, 1], [0, 0, 0]]
    assert counts(data) == {("merged", "a"): 2, ("missing", "b"): 1, ("merged", "c"): 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Pets\n\nCounted in May\n" + CSV, "left out above the table: lines 1, 3"),
        (CSV.replace("4\n", "4\n,\n\n", 2), "4 empty rows (lines 3, 4, 7, 8)"),
        (CSV.replace("4\n", "4\npet,legs\n", 2), "2 repeats of the header (lines 3, 6)"),
        (PETS.to_csv(), "column 0, counting from 0, an index with no name"),
        (CSV.replace(",", ",,"), "column 1, counting from 0, which is empty"),
    ],
    ids=range(5),
)
def test_what_is_left_out_of_a_file_is_counted(csv, text, message):
    data, (found,) = said(pcnum.read_data, csv(text))
    assert message in found and data.x.tolist() == pcnum.read_data(PETS).x.tolist()
    assert said(log_p, pcnum.circuit_for(data, 2), csv(text))[1] == [found]


def test_a_named_index_and_other_arrays_are_named(tmp_path):
    with pytest.warns(DataWarning, match="left out: the index 'pet'"):
        pcnum.read_data(PETS.set_index("pet"))
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=np.ones(3))
    with pytest.warns(DataWarning, match="every array but 'x': 'y'"):
        pcnum.read_data(tmp_path / "a.npz")
    assert len(pcnum.read_data(tmp_path / "a.npz", array="x")) == 3


def test_a_short_later_file_of_known_labels_has_no_header(csv):
    circuit = pcnum.circuit_for(pd.DataFrame([["cat", "tame"], ["dog", "wild"]]), 2)
    assert pcnum.read_data(csv("cat,tame\ndog,wild\n"), circuit).x.tolist() == [[0, 0], [1, 1]]


def test_unseen_labels_are_counted_before_and_after_they_are_lost():
    circuit, later = pcnum.circuit_for(PETS, 2), PETS.assign(pet=PETS["pet"] + ".", legs=[4] * 28 + [9, 8])
    lost = r"30 in column 'pet' \('cat.', 'dog.'\); 2 in column 'legs' \(9, 8\)"
    with pytest.raises(ValueError, match=f"unseen='missing'.* would lose 32 of the 60 cells: {lost}"):
        pcnum.read_data(later, circuit)
    with pytest.warns(DataWarning, match=f"32 cells unknown to the circuit, and read as missing: {lost}"):
        assert pcnum.read_data(later, circuit, unseen="missing").observed.sum() == 28
    with pytest.warns(DataWarning, match="1 in column '1'"):
        pcnum.read_data([[0, 5]], pcnum.circuit_for(np.eye(2), 2), unseen="missing")


@pytest.mark.parametrize(
    ("column", "options"),
    [([-1, 0, 1], {}), (pd.Categorical([0, 1, 2], [2, 1, 0]), {}), ([0, 1, 2], {"missing": 0})],
    ids=["signs", "declared order", "a number as a mark"],
)
def test_a_bare_array_that_could_hold_labels_or_categories_is_refused(column, options):
    data, _ = said(pcnum.read_data, pd.DataFrame({"a": column, "b": [1, 1, 1]}), **options)
    circuit, rows = pcnum.circuit_for(data, 2), np.array([[0, 1], [1, 1]])
    with pytest.raises(ValueError, match="labels or categories' numbers, and these differ in 'a'; give"):
        log_p(circuit, rows)
    as_labels = log_p(circuit, said(pcnum.read_data, rows, circuit)[0])
    assert as_labels == said(log_p, circuit, pd.DataFrame(rows, columns=["a", "b"]))[0]
    as_categories, (message,) = said(log_p, circuit, torch.as_tensor(rows))
    assert "is read as categories" in message
    circuit.columns = None
    assert as_labels != as_categories == log_p(circuit, rows)


@pytest.mark.parametrize("values", [[-1, 1], [300, 400], [-1, 0, 1]])
def test_samples_are_scored_without_a_warning_and_labels_are_refused_with_the_remedy(values):
    circuit = pcnum.circuit_for(pd.DataFrame({"a": values, "b": values}), 2)
    drawn = pcnum.sample(circuit, 50)
    assert log_p(circuit, drawn) == log_p(circuit, circuit.columns.decode(drawn))
    with pytest.raises(ValueError, match=r"a bare array holds no labels.*read_data\(x, circuit\)"):
        log_p(circuit, [[values[0], values[0]]])


def test_a_mask_follows_its_names_and_needs_them_if_columns_move():
    circuit, turned = pcnum.circuit_for(PETS, 2), PETS.iloc[:, ::-1]
    expected = log_p(circuit, PETS, observed=[True, False])
    for mask in (pd.Series({"legs": False, "pet": True}), turned.assign(legs=False, pet=True)):
        assert log_p(circuit, turned, observed=mask) == log_p(circuit, PETS, observed=mask) == expected
    with pytest.raises(ValueError, match="`observed` has no names"):
        log_p(circuit, turned, observed=[True, False])


def test_a_mask_with_other_names_or_other_rows_is_refused():
    circuit = pcnum.circuit_for(PETS, 2)
    with pytest.raises(ValueError, match="cannot match `observed`.* lacks the circuit's columns 'pet'"):
        log_p(circuit, PETS, observed=pd.Series({"legs": False, "pets": True}))
    with pytest.raises(ValueError, match="paired in order or by their index"):
        log_p(circuit, PETS, observed=PETS.notna().iloc[::-1])


def test_a_mask_follows_the_tables_names_if_the_circuit_has_none():
    frame, named = pd.DataFrame({"a": [0, 1, 1], "b": [1, 1, 0]}), pd.Series({"b": False, "a": True})
    circuit, twin = (pcnum.Circuit.random(pcnum.table_tree(2), 2, 2) for _ in range(2))
    assert log_p(circuit, frame, observed=named) == log_p(circuit, frame.to_numpy(), observed=[True, False])
    for trained, mask in ((circuit, named), (twin, [True, False])):
        pcnum.fit(trained, frame, observed=mask, epochs=1, validation=0, progress=False, path="plain")
    assert log_p(circuit, frame) == log_p(twin, frame)


def test_a_table_that_was_read_alone_gets_the_circuits_marks():
    array = np.array([[0, 9], [1, 1], [9, 0]])
    circuit = pcnum.circuit_for(said(pcnum.read_data, array, missing=9, categories=10)[0], 2)
    found, (message,) = said(log_p, circuit, pcnum.read_data(array))
    assert "2 cells read as missing" in message and found == log_p(circuit, array % 9, observed=array != 9)


def test_a_mark_is_found_as_float32_holds_it():
    circuit, array = pcnum.rat_spn(4, 1, depth=2, sums=2, leaves=2), np.array([[0.5, -99.9, 1, 2]], np.float32)
    for source in (array, pd.DataFrame(array)):
        assert said(pcnum.read_data, source, circuit, missing=-99.9)[0].observed.tolist() == [[True, False, True, True]]


def test_one_stray_spelling_is_merged_and_sodium_is_no_mark():
    data, _ = said(pcnum.read_data, pd.DataFrame({"ion": ["Na", "K", "k", "Na"], "charge": [1, 1, "Null", 1]}))
    assert data.x[:, 0].tolist() == [1, 0, 0, 1] and counts(data) == {("merged", "ion"): 1, ("missing", "charge"): 1}


def test_a_name_as_it_is_written_drops_only_its_own_column():
    assert pcnum.read_data(pd.DataFrame({"x": [0], "X": [1]}), drop="x").columns.names == ("X",)


def test_a_column_that_the_circuit_needs_cannot_be_dropped():
    with pytest.raises(ValueError, match="none can be dropped"):
        pcnum.read_data(np.eye(2), pcnum.circuit_for(np.eye(2), 2), drop=0)


def test_gaussian_leaves_remember_their_columns_too():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)), columns=list("abcd"))
    circuit = pcnum.rat_spn(4, 1, depth=2, sums=2, leaves=2)
    pcnum.fit(circuit, frame, epochs=1, progress=False)
    assert log_p(circuit, frame.iloc[:, ::-1]) == log_p(circuit, frame.to_numpy())


@pytest.mark.parametrize("kind", MASKED)
def test_masked_entries_are_marginalised_or_refused(kind):
    values, present = np.array([[1, 99], [0, 1], [-5, 0]]), np.array([[True, False], [True, True], [False, True]])
    masked = MASKED[kind](values, present)
    data, _ = said(pcnum.read_data, masked)
    assert (data.categories, data.observed.tolist()) == (2, present.tolist())
    assert counts(data) == {("missing", "0"): 1, ("missing", "1"): 1}
    circuit, _ = said(pcnum.circuit_for, masked, 2)
    joint = np.exp(log_p(circuit, [[0, 0], [0, 1], [1, 0], [1, 1]])).reshape(2, 2)
    np.testing.assert_allclose(np.exp(log_p(circuit, masked)), [joint[1].sum(), joint[0, 1], joint[:, 0].sum()])
    twin = pcnum.circuit_for(data, 2)
    pcnum.fit(circuit, masked, epochs=1, validation=0, progress=False, path="plain")
    pcnum.fit(twin, values, observed=present, epochs=1, validation=0, progress=False, path="plain")
    assert log_p(circuit, data) == log_p(twin, data)
    with pytest.raises(ValueError, match="observed is a masked array"):
        log_p(circuit, values * present, observed=MASKED[kind](present, present))


def test_masked_labels_are_missing_too():
    mask = [[False, True], [False, False], [True, False]]
    records = np.ma.array([("a", 7), ("b", 300), ("c", 400)], [("p", "U1"), ("q", int)], mask=list(map(tuple, mask)))
    for array in (
        np.ma.array([["a", "x"], ["b", "y"], ["c", "z"]], mask=mask),
        np.ma.array(-np.eye(3, 2), mask=mask),
        records,
    ):
        assert said(pcnum.read_data, array)[0].frame().isna().to_numpy().tolist() == mask
    with pytest.raises(ValueError, match="y is a masked array"):
        pcnum.fit_classifier(pcnum.rat_spn(4, 2, depth=2), np.eye(4), np.ma.masked_equal([0, 1, 0, 1], 1))


def test_a_warning_points_at_the_users_line():
    with pytest.warns(DataWarning) as caught:
        pcnum.circuit_for(pd.DataFrame({"a": ["x", "?"]}), 2)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_command_prints_each_warning_once(csv, tmp_path):
    pcnum.circuit_for(PETS, 2).save(tmp_path / "c")
    file = csv("Pets\n" + CSV + "CAT,?\n")
    command = [sys.executable, "-m", "pcnum", "score", tmp_path / "c", file, "--dtype", "float64"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert len(lines) == 3 and all(line.startswith("pcnum: warning: t.csv: ") for line in lines)
