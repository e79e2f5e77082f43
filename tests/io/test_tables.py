"""Users' files, as they really save them."""

import doctest
import gzip
import io
import os
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import all_states
from scipy import stats

import pcnum
from pcnum.circuit import limits

pytestmark = pytest.mark.filterwarnings("ignore::pcnum.DataWarning")
RNG = np.random.default_rng(0)
VALUES = {
    "Colour": ["red", "green", "navy, dark", "None"],
    "legs": [0, 2, 4],
    "year": [1999, 2024],
    "tame": ["yes", "no"],
}
FRAME = pd.DataFrame({name: RNG.choice(values, 60) for name, values in VALUES.items()}, dtype=object)
FRAME = FRAME.mask(RNG.random((60, 4)) < 0.1).dropna(how="all")
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
BITS = RNG.integers(2, size=(40, 6))


def write(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def idx(array, code=8):
    return bytes([0, 0, code, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def assert_same(data, other):
    assert data.x.tolist() == other.x.tolist() and data.categories == other.categories
    assert data.frame().isna().to_numpy().tolist() == other.frame().isna().to_numpy().tolist()


@pytest.fixture(scope="module")
def circuit():
    return pcnum.circuit_for(FRAME, 3)


def test_a_table_is_understood(tmp_path):
    data = pcnum.read_data(write(tmp_path, CLEAN))
    assert data.columns.names == tuple(FRAME)
    assert data.columns.labels == (
        ("green", "navy, dark", "None", "red"),
        tuple("01234"),
        ("1999", "2024"),
        ("no", "yes"),
    )
    assert data.frame().to_csv(index=False) == CLEAN
    assert data.observed.tolist() == FRAME.notna().to_numpy().tolist()


VARIANTS = {
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.upper(),
    "title": "Animals, as counted\n\n" + CLEAN,
    "padded title": "Animals,,,\nExported:,2024-01-01,,\n,,,\n" + CLEAN,
    "sep line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n", 5) + "\n\n",
    "spaces": FRAME.to_csv(index=False, sep="|").replace("|", " | "),
    "quotes": FRAME.to_csv(index=False, quoting=1),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "index": FRAME.to_csv(),
    "markers": FRAME.to_csv(index=False, na_rep="?"),
    "floats": FRAME.astype({"legs": float, "year": float}).to_csv(index=False, na_rep="NaN"),
    "decimal commas": FRAME.astype({"legs": float}).to_csv(index=False, sep=";", decimal=","),
    "full-width digits": CLEAN.replace(",2,", ",２,", 1),
    "short title": "a,b,c,d,e,f,g,h\n" + CLEAN,
    "no header": BODY,
    "two pages": CLEAN + HEADER + "\n",
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_file_does(tmp_path, circuit, name):
    clean, file = pcnum.read_data(FRAME), write(tmp_path, VARIANTS[name])
    assert_same(pcnum.read_data(file, circuit), clean)
    if name != "no header":  # unnamed columns of small numbers are kept as they are
        assert_same(pcnum.read_data(file), clean)


@pytest.mark.parametrize(
    "content",
    [
        pd.DataFrame(BITS).to_csv(index=False, header=False),
        pd.DataFrame(BITS).to_csv(),
        pd.DataFrame(BITS).to_csv(index=False),
        "My bits\n" + pd.DataFrame(BITS).to_csv(index=False, header=False, sep=";"),
        saved(np.savetxt, BITS),
        saved(np.savetxt, BITS, header="a b c d e f"),
        saved(np.savetxt, BITS, delimiter=",", header="a,b,c,d,e,f"),
        saved(np.save, BITS.astype(bool)),
        gzip.compress(saved(np.save, np.asfortranarray(BITS.astype(">f4")))),
        saved(np.savez_compressed, x=BITS, y=BITS[:, 0]),
        idx(BITS.astype("u1")),
        gzip.compress(idx(BITS.astype(">i4"), 12)),
    ],
    ids=range(12),
)
def test_every_format_gives_the_same_numbers(tmp_path, content):
    data = pcnum.read_data(write(tmp_path, content))
    assert (data.x.tolist(), data.categories, data.observed) == (BITS.tolist(), 2, None)


def test_images_keep_their_shape_and_their_missing_pixels(tmp_path):
    images = RNG.integers(200, size=(9, 1, 3, 4)).astype(float)
    images[2, 0, 1, 1] = np.nan
    data = pcnum.read_data(write(tmp_path, saved(np.save, images)))
    assert data.categories == 256 and (~data.observed).nonzero().tolist() == [[2, 1, 1]]
    assert pcnum.circuit_for(data, 2).image_shape == (3, 4)


def test_a_second_file_is_read_as_the_first_was(tmp_path):
    first = FRAME.assign(id=range(len(FRAME))).fillna({"tame": "-"})
    circuit = pcnum.circuit_for(data := pcnum.read_data(first, drop="ID", missing="-"), 3)
    pcnum.fit(circuit, data, epochs=2, progress=False)
    circuit.save(tmp_path / "c")
    loaded, rows = pcnum.Circuit.load(tmp_path / "c"), (first["Colour"] == "red").to_numpy()
    second = write(tmp_path, first[rows].iloc[:, ::-1].to_csv(index=False).upper())
    expected = pcnum.log_likelihood(circuit, data.x, observed=data.observed)[rows.copy()]
    for source in (second, str(second), first[rows], pcnum.read_data(second, drop="id", missing="-")):
        torch.testing.assert_close(pcnum.log_likelihood(loaded, source), expected, rtol=0, atol=0)


def test_a_missing_cell_is_summed_over_and_padding_has_no_mass(circuit):
    row = {"Colour": "red", "legs": 2, "year": 1999}
    both, hidden = (pd.DataFrame([row | {"tame": cell} for cell in cells]) for cells in (["yes", "no"], [None]))
    total = pcnum.log_likelihood(circuit, both, dtype=torch.float64).logsumexp(0).item()
    assert pcnum.log_likelihood(circuit, hidden, dtype=torch.float64).item() == pytest.approx(total, abs=1e-14)
    assert pcnum.conditional_log_likelihood(circuit, hidden, given=np.ones(4, bool)).item() == 0
    assert circuit.columns.decode(pcnum.impute(circuit, hidden))["tame"].item() in ("yes", "no")
    assert pcnum.log_likelihood(circuit, all_states(circuit)).isfinite().sum() == 4 * 5 * 2 * 2
    assert pcnum.read_data(hidden.assign(tame="maybe"), circuit, unseen="missing").observed.tolist() == [[1, 1, 1, 0]]


def test_fit_gives_a_plain_circuit_its_first_tables_columns():
    circuit = pcnum.Circuit.random(pcnum.table_tree(4), 2, 5)
    pcnum.fit(circuit, FRAME, epochs=1, progress=False)
    assert circuit.columns == pcnum.read_data(FRAME).columns
    assert set(circuit.columns.decode(pcnum.sample(circuit, 200))["tame"]) == {"yes", "no"}
    with pytest.raises(ValueError, match="'Colour' has 4 labels, but the circuit has 3"):
        pcnum.fit(pcnum.Circuit.random(pcnum.table_tree(4), 2, 3), FRAME)


def test_gaussian_leaves_take_measurements(tmp_path):
    circuit, x = pcnum.rat_spn(4, 2, depth=2, sums=2, leaves=2), RNG.normal(size=(30, 4))
    x[3, 1] = np.nan
    file = write(tmp_path, pd.DataFrame(x, columns=list("abcd")).to_csv(index=False))
    assert torch.equal(pcnum.log_likelihood(circuit, file), pcnum.log_likelihood(circuit, x, observed=x == x))


@pytest.fixture
def mixed():
    """A count of 300 trials, a real number and one of three categories, all independent."""
    leaves = [
        pcnum.Binomials([0], 300, [[0.3]]),
        pcnum.Gaussians([[1]], [[[1.0]]], [[[4.0]]]),
        pcnum.Categoricals([2], [[[0.2, 0.3, 0.5]]]),
    ]
    return pcnum.Circuit.from_arrays(leaves, [([[0, 1, 2]], [[[1.0]]])])


MEASURED = pd.DataFrame({"hits": [90, 300, None], "height": [0.5, -2.25, 3], "kind": [2, 0, 1]})
MEASURED_LOG_P = stats.norm.logpdf([0.5, -2.25, 3], 1, 2) + np.log([0.5, 0.2, 0.3])
MEASURED_LOG_P[:2] += stats.binom.logpmf([90, 300], 300, 0.3)


def test_each_column_is_read_as_its_own_leaf_takes_it(tmp_path, mixed):
    files = write(tmp_path, MEASURED.to_csv(index=False)), write(tmp_path, saved(np.save, MEASURED.to_numpy()), "t.npy")
    for source in (MEASURED, *files):
        np.testing.assert_allclose(mixed(source, dtype=torch.float64).detach(), MEASURED_LOG_P, rtol=1e-12)
    for column, value, most in (("hits", 301, 300), ("hits", 2.5, 300), ("kind", 3, 2), ("kind", -1, 2)):
        wrong = MEASURED.assign(**{column: value})
        for source in (wrong, wrong.to_numpy()):
            with pytest.raises(ValueError, match=f"{value}.* not a whole number from 0 to {most}.* lose 3 of the 9"):
                pcnum.read_data(source, mixed)
            assert not pcnum.read_data(source, mixed, unseen="missing").observed[:, list(MEASURED).index(column)].any()


def test_mixed_leaves_take_labels_for_some_columns(tmp_path, mixed):
    worded = MEASURED.assign(kind=["z", "y", "x"])
    with pytest.raises(ValueError, match="no labels for this column"):
        mixed(worded)
    mixed.columns = pcnum.Columns(tuple(MEASURED), ((), ("a", "b"), ()))
    with pytest.raises(ValueError, match="'height' has 2 labels, but the circuit has a real number there"):
        mixed.save(tmp_path / "c")
    mixed.columns = pcnum.Columns(tuple(MEASURED), ((), (), ("y", "x", "z")))
    mixed.save(tmp_path / "c")
    loaded = pcnum.Circuit.load(tmp_path / "c")
    np.testing.assert_allclose(loaded(worded.iloc[:, ::-1], dtype=torch.float64).detach(), MEASURED_LOG_P, rtol=1e-12)
    assert pcnum.read_data(worded, loaded).frame().to_csv() == worded.to_csv()


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        (",a,b\n0,x,u\n1,y,v\n2,z,w\n", ("a", "b"), 3),
        ("pet,tame\n" + "dog,yes\ncat,no\n" * 5, ("pet", "tame"), 10),
        ("dog,yes\ncat,no\ndog,no\ncat,yes\n", None, 4),
        ("|1x3 Cross validator\n25, Private, 7\n38, Private, 9\n", None, 2),
        ("a,,1\n" * 10 + "b,first,7\n" + "a,c,0\nb,d,1\n" * 25, None, 61),
    ],
    ids=["index", "words", "words without names", "title without names", "gaps first"],
)
def test_no_row_is_taken_for_another_kind(tmp_path, content, names, rows):
    data = pcnum.read_data(write(tmp_path, content))
    assert (data.columns.names, len(data)) == (names, rows)


def test_rows_keep_their_lines_and_one_may_equal_the_header(tmp_path, circuit):
    data = pcnum.read_data(write(tmp_path, "a,b\na,b\n,\nc,b\na,d\n"), header=1)
    assert data.lines.tolist() == [2, 4, 5] and data[1:].lines.tolist() == [4, 5]
    assert pcnum.read_data(write(tmp_path, "red,2,1999,no"), circuit).x.tolist() == [[3, 2, 0, 0]]


@pytest.mark.parametrize("mark", [99, 99.0, "99"])
def test_a_number_marks_missing_cells_however_it_is_spelled(mark):
    for source in (pd.DataFrame({"n": [0, 99, None, 1]}), np.array([[0], [99], [np.nan], [1]])):
        data = pcnum.read_data(source, missing=mark)
        assert data.categories == 2 and data.observed.flatten().tolist() == [True, False, False, True]


def test_numbered_columns_go_by_their_numbers_and_bare_arrays_hold_no_labels():
    frame = pd.DataFrame(BITS)
    assert pcnum.read_data(frame.iloc[:, ::-1], pcnum.circuit_for(frame, 2)).x.tolist() == BITS.tolist()
    assert pcnum.read_data(pcnum.read_data(frame), drop=0).x.tolist() == BITS[:, 1:].tolist()
    with pytest.raises(ValueError, match="values are labels"):
        pcnum.circuit_for(2 * BITS - 1)


@pytest.mark.parametrize("separator", [";", "\t", "|", " "])
@pytest.mark.parametrize("minus", ["-", "\u2212"])
@pytest.mark.parametrize("header", ["", "a;b;c\n"])
def test_decimal_commas_are_neither_separators_nor_a_header(tmp_path, separator, minus, header):
    numbers = np.r_[[[0.12, -1.5, 2.25]], np.random.default_rng(0).normal(size=(49, 3)).round(2)]
    text = header + pd.DataFrame(numbers).to_csv(index=False, header=False, sep=";", decimal=",")
    data = pcnum.read_data(write(tmp_path, text.replace(";", separator).replace("-", minus)))
    assert data.x.tolist() == numbers.tolist() and data.changes.empty


@pytest.mark.parametrize(
    ("content", "option", "value", "rows"),
    [
        ("kg\n1,5\n2,25\n", "separator", ";", [[1.5], [2.25]]),
        ("kg\n1,5\n2\n3\n4\n", "separator", ";", [[1.5], [2], [3], [4]]),
        ("1,5\n2,25\n", "separator", ";", [[1.5], [2.25]]),
        ("1,5\n2,25\n", "separator", ",", [[1, 5], [2, 25]]),
        ("a,b;1\na,b;0\n", "separator", ";", [["a,b", "1"], ["a,b", "0"]]),
        ("n tags\n1 a;b\n1 a;b\n", "separator", " ", [["1", "a;b"], ["1", "a;b"]]),
        ("n kind\n1 x\n", "separator", " ", [["1", "x"]]),
        ("n;x\n1;1.200\n0;2,5\n", "decimal", ",", [["1", 1200], ["0", 2.5]]),
        ("n;x\n1;1.200\n0;900\n", "decimal", ".", [["1", 1.2], ["0", 900]]),
        ("n;x\n1;1,200\n0;900\n", "decimal", ".", [["1", "1200"], ["0", "900"]]),
        ("n;x\n1;1 200,5\n0;2 000\n", "decimal", ",", [["1", 1200.5], ["0", 2000]]),
        ("pet,tame\ndog,yes\n", "header", 1, [["dog", "yes"]]),
        ("dog,yes\ncat,no\n", "header", 0, [["dog", "yes"], ["cat", "no"]]),
        ("0,1,2\n1,0,0\n", "header", 1, [[1, 0, 0]]),
        ("0,1,2\n3,4,5\n", "header", 0, [[0, 1, 2], [3, 4, 5]]),
        ("n.a.,4\n1.5,4\n", "header", 1, [[1.5, "4"]]),
        ("a,n\nx,1\nx,0\ny,\n", "header", 1, [["x", "1"], ["x", "0"], ["y", None]]),
        ('a,n\n"x,1\ny",0\n', "header", 1, [["x,1\ny", "0"]]),
        ("n,m\n1,1\n-,0\n", "missing", "-", [["1", "1"], [None, "0"]]),
        ("n,m\n1,1\n2+,0\n", "missing", "", [["1", "1"], ["2+", "0"]]),
        ("land,n\nDE,1\nNA,0\n", "missing", "", [["DE", "1"], ["NA", "0"]]),
        ("name,n\nSmith,1\nNull,0\n", "missing", "null", [["Smith", "1"], [None, "0"]]),
        ("gene,n\nAa,1\naa,0\n", "match_case", True, [["Aa", "1"], ["aa", "0"]]),
        ("ok,n\nY,1\ny,0\n", "match_case", False, [["Y", "1"], ["Y", "0"]]),
    ],
)
def test_what_is_in_doubt_names_the_option_that_settles_it(tmp_path, content, option, value, rows):
    file = write(tmp_path, content)
    with pytest.raises(ValueError, match=f"{option}="):
        pcnum.read_data(file)
    frame = pcnum.read_data(file, **{option: value}).frame().astype(object)
    assert frame.where(frame.notna(), None).to_numpy().tolist() == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "could be a header or data"),
        (CLEAN + "red,2\n", f"line {len(FRAME) + 2} has 2 cells, but the table has 4"),
        (CLEAN + "red,2,1999,no,1\n", "has 5 cells"),
        (CLEAN + '"red,2,1999,no\n', "stray quote"),
        (CLEAN + 'red,2,"1,999",no\n', "column 'year': '1,999' has a mark that may be decimal"),
        (CLEAN + "Total,120,,\n", "row of totals"),
        (CLEAN.replace("legs", "YEAR"), "2 columns are named"),
        (CLEAN.replace("legs", ""), "column 1, counting from 0, has values but no name"),
        ("a,b,c,d\n" + CLEAN, "line 1 .* could be a header or data"),
        ("x,p\n" + "y,p\nz,q\n" * 9, "line 1 .* could be a header or data"),
        ("0,1\n" + pd.DataFrame(BITS).to_csv(index=False, header=False), "line 1 could be a title or data"),
        ("1,2,3,4,5\n" + pd.DataFrame(RNG.integers(1, 6, (99, 5))).to_csv(index=False, header=False), "could be a"),
        ("2019;2020\n" + "0;1\n1;1\n" * 9, "could be a header"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("red", "röd").encode("cp1252"), "UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "cut off"),
        (saved(np.save, BITS.reshape(-1, 2, 3) / 2), r"0.5, not a whole number .* scaled to \[0, 1\]"),
        (saved(np.save, BITS[0]), r"shape \[6\]"),
        (saved(np.save, BITS.astype(object)), "pickled"),
        (saved(np.savez, train=BITS, test=BITS), "arrays train, test; choose one"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_first_file_that_is_unclear_gets_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"t.csv: .*{message}"):
        pcnum.read_data(write(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "\nred,2,1999,no\nblue,2,1999,no", "line 3, column 'Colour': 'blue' is not one of its labels"),
        (FRAME.drop(columns="year").to_csv(index=False), "lacks the circuit's columns 'year'"),
        (FRAME.assign(more=1).to_csv(index=False), "has no column 'more'"),
        (saved(np.save, BITS), "6 columns, but the circuit has 4"),
    ],
    ids=range(4),
)
def test_a_second_file_that_does_not_fit_gets_its_cause(tmp_path, circuit, content, message):
    with pytest.raises(ValueError, match=message):
        pcnum.log_likelihood(circuit, write(tmp_path, content))


def test_options_choose_an_array_and_its_columns(tmp_path):
    file = write(tmp_path, saved(np.savez, train=BITS, test=BITS[:3]))
    data = pcnum.read_data(file, array="test", categories=7, drop=[0])
    assert data.x.tolist() == BITS[:3, 1:].tolist() and data.categories == 7


def npy_header(shape):
    return saved(np.lib.format.write_array_header_1_0, {"descr": "<f8", "fortran_order": False, "shape": shape})


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        lambda: gzip.compress(b"0,1," * 2**18) * (limits.MAX_TEXT // 2**20 + 1),
        lambda: gzip.compress(b"\n" * (limits.MAX_ROWS + 1)),
        lambda: "0," * limits.MAX_COLUMNS + "1",
        lambda: "a" * (limits.MAX_LINE + 1),
        lambda: "n,m\n" + "\n".join(map("n{},1".format, range(limits.MAX_CATEGORIES + 1))),
        lambda: npy_header((10**9, 784)),
        lambda: zipped(npy_header((2, limits.MAX_VARIABLES + 1))),
        lambda: bytes([0, 0, 8, 3]) + struct.pack(">3I", 10**6, 1000, 1000),
        lambda: None,
    ],
)
def test_a_file_past_a_limit_is_refused_without_a_large_allocation(tmp_path, make):
    file = write(tmp_path, (content := make()) or b"")
    if content is None:
        os.truncate(file, limits.MAX_FILE + 1)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="t.csv: .*limit"):
            pcnum.read_data(file)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_too_many_components_are_refused():
    with pytest.raises(ValueError, match="components must be .* to 131,072"):
        pcnum.Circuit.random(pcnum.table_tree(2), limits.MAX_COMPONENTS + 1, 2)


def damaged(content, count=250):
    """Seeded cuts, flips, insertions and overwrites, mostly near the header."""
    rng = np.random.default_rng(len(content))
    for _ in range(count):
        place = int(rng.integers(len(content) if rng.random() < 0.5 else min(len(content), 128)))
        head, tail, noise = content[:place], content[place + 1 :], rng.bytes(int(rng.integers(1, 6)))
        flipped = bytes([content[place] ^ 1 << int(rng.integers(8))])
        yield [head, head + flipped + tail, head + noise + content[place:], head + noise + tail[len(noise) - 1 :]][
            rng.integers(4)
        ]


IMAGES = RNG.integers(256, size=(3, 4, 5), dtype=np.uint8)


@pytest.mark.parametrize(
    ("content", "checked"),
    [
        (gzip.compress(idx(IMAGES), mtime=0), True),
        (saved(np.savez_compressed, IMAGES), True),
        (idx(IMAGES), False),
        (saved(np.save, IMAGES), False),
        (CLEAN.encode(), False),
    ],
    ids=["idx.gz", "npz", "idx", "npy", "csv"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_data_file_is_named_or_has_no_checksum_to_tell(tmp_path, content, checked):
    refused = 0
    for variant in damaged(content):
        try:
            data = pcnum.read_data(write(tmp_path, variant))
        except ValueError as error:
            assert "t.csv" in str(error)
            refused += 1
        else:
            assert not checked or data.x.tolist() == IMAGES.tolist()
    assert refused > 100


def test_a_damaged_circuit_is_named_or_is_the_same_circuit(tmp_path, circuit):
    circuit.save(tmp_path / "c")
    for variant in damaged((tmp_path / "c").read_bytes(), 500):
        try:
            loaded = pcnum.Circuit.load(write(tmp_path, variant, "bad.safetensors"))
        except ValueError as error:
            assert "bad.safetensors" in str(error)
        else:
            torch.testing.assert_close(loaded.state_dict(), circuit.state_dict(), rtol=0, atol=0)
            assert loaded.columns == circuit.columns


def test_a_real_table_trains_past_independence():
    folder = Path(os.environ.get("PCNUM_DATA", "")) / "twenty" / "nltcs"
    if not folder.is_dir():
        pytest.skip("needs twenty/nltcs in PCNUM_DATA")
    circuit = pcnum.circuit_for(train := pcnum.read_data(folder / "nltcs.train.data.gz"), 8)
    pcnum.fit(circuit, train, epochs=2, progress=False)
    rates = train.x.double().mean(0)
    independent = torch.special.entr(rates).sum() + torch.special.entr(1 - rates).sum()
    assert train.x.shape == (16181, 16)
    assert pcnum.log_likelihood(circuit, folder / "nltcs.test.data.gz").mean() > 2 - independent


def test_the_manuals_examples_print_what_it_says(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / "tables.md").read_text(encoding="utf-8").replace("```", "")
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(text, {}, "tables.md", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted and not failed
