import sys
from datetime import datetime

import openpyxl
import pytest

from tracegrade import ConfigError, read_dataset

TABLE = [["Question", "Answer", "Retrieved contexts"], ["When?", "At seven.", '["One.", "Two."]']]
ROWS = [{"inputs": {"question": "When?"}, "outputs": "At seven.", "documents": ["One.", "Two."]}]


@pytest.fixture
def workbook(tmp_path):
    def write(change=lambda book: None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        change(book)
        book.save(tmp_path / "data.xlsx")
        return tmp_path / "data.xlsx"

    return write


def test_the_table_is_found_below_a_title_and_behind_a_sheet_of_notes(workbook):
    indented = [[None, *row] for row in TABLE]
    assert read_dataset(workbook(notes=[["Read me"]], cases=[["March"], [], *indented, [None, " "]])) == ROWS


def test_of_several_tables_one_must_be_named(workbook, cli):
    path = workbook(old=[*TABLE, TABLE[1]], new=TABLE)
    assert read_dataset(path, sheet="new") == ROWS
    assert "'old', 'new'. Name one: --sheet" in cli("evaluate", path, "--scorers", "pii_detection").output
    assert ": 2 rows" in cli("evaluate", path, "--scorers", "pii_detection", "--sheet", "old").output
    with pytest.raises(ConfigError, match="no sheet named 'mew'"):
        read_dataset(path, sheet="mew")


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        (12.5, "0.00", "12.50"),
        (12.567, "0.00", "12.567"),
        (0.07, "0%", "7%"),
        (0.1 + 0.2, "General", "0.3"),
        (0, "General", "0"),
        (False, "General", "FALSE"),
        (datetime(2026, 3, 1), "dd/mm/yyyy", "2026-03-01"),
    ],
)
def test_cells_become_text(workbook, value, number_format, text):
    def change(book):
        book["cases"]["B2"].number_format = number_format

    assert read_dataset(workbook(change, cases=[["question", "answer"], ["What?", value]]))[0]["outputs"] == text


def test_a_merged_cell_belongs_to_each_of_its_rows(workbook):
    path = workbook(lambda book: book["a"].merge_cells("B2:B3"), a=[["question", "truth"], ["When?", "7"], ["Time?"]])
    assert [row["expectations"] for row in read_dataset(path)] == [{"expected_response": "7"}] * 2


def test_a_formula_without_its_result_is_not_an_empty_cell(workbook):
    with pytest.raises(ConfigError, match="cell B2 holds a formula"):
        read_dataset(workbook(a=[["question", "truth"], ["What?", "=1+1"]]))


def test_without_the_extra_the_message_names_it(workbook, monkeypatch):
    path = workbook(a=TABLE)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ConfigError, match=r"tracegrade\[xlsx\]"):
        read_dataset(path)
