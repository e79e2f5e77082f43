"""Result tables keep every digit and all their text through a CSV file."""

import csv
import math

import numpy as np
import pandas as pd
import pytest

import pcnum


def test_a_table_comes_back_whole_and_its_text_is_no_formula(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-x", " +y", "'quoted", "NaN", "None", 'a,"b"\nc', "Größe"]
    table = pd.DataFrame(
        {"=name": texts, "nan": [-0.1, 1 / 3, math.inf, -math.inf, math.nan, 5e-324, 0, 1, 2], "n": range(-9, 0)}
    )
    pcnum.write_results(table, tmp_path / "table.csv")
    pd.testing.assert_frame_equal(pcnum.read_results(tmp_path / "table.csv"), table, check_exact=True)
    with (tmp_path / "table.csv").open(newline="", encoding="utf-8") as file:
        first_cells = [row[0] for row in csv.reader(file)]
    assert first_cells[:5] == ["'=name", "'=1+1", "'@SUM(A1)", "'-x", "' +y"]


def test_a_named_index_and_text_that_looks_like_numbers_survive(tmp_path):
    table = pd.DataFrame(
        {"scheme": ["a", "b"], "source": ["007", "1e5"], "flag": ["True", "false"], "kept": [True, False]}
    )
    pcnum.write_results(table.set_index("scheme"), tmp_path / "table.csv")
    pd.testing.assert_frame_equal(pcnum.read_results(tmp_path / "table.csv"), table)


def test_every_digit_survives(tmp_path):
    table = pd.DataFrame({"error": np.exp(np.random.default_rng(0).normal(0, 30, 2000))})
    pcnum.write_results(table, tmp_path / "table.csv")
    assert pcnum.read_results(tmp_path / "table.csv")["error"].tolist() == table["error"].tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,format_version\n1,2\n", "version 2"),
        (b"a;format_version\n1;1\n", "commas"),
        (b"", "not a table"),
        (b"\xff\xfe\x00", "not a table"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "other.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"other.csv.*{message}"):
        pcnum.read_results(tmp_path / "other.csv")
