import gzip

import pytest

from fedge_agent.data import cells
from fedge_agent.data.files import load

CLEAN = "a,b,label\n0.5,-1.25,idle\n2,3000,idle\n4,5.5,run\n6,7,run\n"
SAMPLES = ([[[0.5, 2], [-1.25, 3000]], [[4, 6], [5.5, 7]]], [0, 1])


def each_line(template):
    return "".join(template.format(*line.split(",")) + "\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "quotes": each_line('"{}", "{}","{}"'),
    "quoted decimal commas": each_line('"{}","{}",{}').replace(".", ","),
    "upper case": CLEAN.upper(),
    "spaces": each_line(" {} , {} , {} "),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "rows of separators": CLEAN.replace("\n", "\n,,\n"),
    "title": 'Pump 3; "a", north hall\n\n' + CLEAN,
    "wrapped name": each_line("x,{},{},{}").replace("x", '"a long\nname"', 1),
    "commented header": "# " + CLEAN,
    "index column": ",a,b,label\n0,0.5,-1.25,idle\n1,2,3000,idle\n2,4,5.5,run\n3,6,7,run\n",
    "other order and text": each_line("{2},some text,{1},some text,{0}"),
    "newlines in a cell": each_line('"one,\n\ntwo",{},{},{}').replace('"one,\n\ntwo"', "note", 1),
    "trailing separators": each_line("{},{},{},,"),
    "trailing separator in the header only": CLEAN.replace("label", "label,"),
    "exponent and minus sign": CLEAN.replace("3000", "3E+03").replace("-", "\N{MINUS SIGN}"),
    "no final newline": CLEAN[:-1],
}


@pytest.fixture(autouse=True, params=[1, 1000], ids=["a block a line", "one block"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(cells, "BLOCK_CHARACTERS", request.param)


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, series, listed, text):
    data = load(write(text), series(), 0)
    assert (listed(data.all), data.notes) == (SAMPLES, ())


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("12 V", "is not a number"),
        ("1_0", "is not a number"),
        ("-inf", "is infinite, or too large for float32"),
        ("4e38", "is infinite, or too large for float32"),
        ("1 234.5", "has thousands separators; save the file without them"),
    ],
)
def test_a_bad_value_is_quoted_to_the_owner_but_not_to_the_coordinator(write, series, refusal, cell, cause):
    path = write(f'Title\na,b,label,note\n1,2,idle,"two\nlines"\n\n3,{cell},idle,\n')
    error = refusal(path, series())
    assert str(error) == f'{path}, line 6: "{cell}" in column b {cause}'
    assert error.public == f"pump.csv, line 6: a value in column b {cause}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,idle\n1,idle\n", "line 3: the header has 3 columns, but this row has 2"),
        ("a,b,label\n1,2,5,idle\n1,idle\n", "line 2: the header has 3 columns, but this row has 4"),
        ("a,b,label, A\n1,2,idle,3\n", 'line 1: 2 columns are named "a"'),
        ('a,b,label\n1,2,"idle\n1,2,idle\n1,2,idle', "line 2: a quote is not closed"),
        ("a;b;label\n0,5;1;idle\n1.234;1;idle\n", "line 3: a value in column a has a point, but other numbers"),
        ("a\tb\tlabel\n999\t1\tidle\n1,234\t1\tidle\n", "line 3: a value in column a has a comma that may mark"),
        ("a;b;label\n999;1;idle\n1.234;1;idle\n", "line 3: a value in column a has a point that may mark"),
        ('a,b,label\n"1,234",0.5,idle\n', "line 2: a value in column a has a comma that may mark"),
    ],
)
def test_a_wrong_or_ambiguous_table_is_refused_at_its_line(write, series, refusal, text, message):
    assert refusal(write(text), series()).public.startswith(f"pump.csv, {message}")


def test_rows_above_the_header_are_not_skipped_in_silence(write, series):
    data = load(write("Pump 3\n8,9,idle\n" + CLEAN), series(), 0)
    assert data.notes == ("left out 1 line of numbers above the header (pump.csv, line 2)",)


def test_a_later_number_can_show_that_commas_are_decimal(write, series, listed):
    path = write("a\tb\tlabel\n1,125\t1\tidle\n0,125\t1\tidle\n")
    assert listed(load(path, series(), 0).all)[0] == [[[1.125, 0.125], [1, 1]]]


def test_a_missing_column_is_offered_the_nearest_unused_one(write, series, refusal):
    error = refusal(write("Title\nacc_y;accel_x;label\n1;2;idle\n"), series(channels=("acc_x", "acc_y")))
    assert str(error).endswith('line 2: no column is named "acc_x"; did you mean "accel_x"?')


def test_the_first_row_of_a_file_with_no_header_stays_on_the_board(write, series, refusal):
    error = refusal(write("0.918,0.777,idle\n"), series())
    assert error.public == """pump.csv, line 1: no column is named "a" (3 of the job's 3 columns are missing)""" + (
        "; if the file has no header, name its columns in data.columns"
    )


@pytest.mark.parametrize("order", ["le", "be"])
@pytest.mark.parametrize(("name", "pack"), [("pump.txt", bytes), ("pump.csv.gz", gzip.compress)])
def test_excels_unicode_text_reads_like_utf_8(tmp_path, series, listed, order, name, pack):
    text = "\ufeff" + CLEAN.replace(",", "\t").replace("\n", "\r\n")
    (tmp_path / name).write_bytes(pack(text.encode(f"utf-16-{order}")))
    data = load(tmp_path, series(), 0)
    assert (listed(data.all), data.notes) == (SAMPLES, ())


def test_an_encoding_that_would_have_to_be_guessed_is_refused(tmp_path, series, refusal):
    (tmp_path / "pump.csv").write_text(CLEAN.replace("run", "läuft"), encoding="cp1252")
    assert "pump.csv: is not UTF-8" in refusal(tmp_path, series()).public


@pytest.mark.parametrize(
    ("start", "last"),
    [
        ("a,b,label\n1,2,run\n", "3,4.75,run_fast"),
        ("label,a,b\nrun,1,2.25\n", "run_fast,3,14.75"),
        ("label,a,b\nrun,1,2.25e+00\n", "run_fast,3,1.25e+02"),
        ("a,b,label\n1,2,run\n", '"3","4.75","run_fast"'),
        ("label,a,b\nrun,1,2,\n", "run_fast,3,14,"),
    ],
)
def test_a_last_line_gives_no_sample_while_its_file_is_open_for_writing(write, series, listed, start, last):
    spec, path = series(classes=("run", "run_fast"), window=1), write(start)
    with path.open("a") as logger:
        for letter in last:
            print(letter, end="", file=logger, flush=True)
            data = load(path, spec, 0)
            assert len(data.all) == 1
            assert data.notes == ("left out 1 last line with no newline, which may be unfinished (pump.csv, line 3)",)
    data = load(path, spec, 0)
    assert listed(data.all) == listed(load(write(start + last + "\n"), spec, 0).all)
    assert (len(data.all), data.notes) == (2, ())


@pytest.mark.parametrize(
    ("header", "row", "last", "kept"),
    [
        ("label,a,b", "run,1,2", "run,5,6", True),
        ("label,a,b", "run,1,2.25", "run,5,6.75", True),
        ("label,a,b", "run,1,2.25", "run,5,6.7", False),
        ("label,a,b", "run,1,2.25", "run,5,", False),
        ("label,a,b", "run,1,2.25", "run,5", False),
        ("label,a,b", "run,1,2e3", "run,5,2e", False),
        ("a,b,label", "1,2,run", "3,4,run", True),
        ("a,b,label", "1,2,run", "3,4,run_fast", True),
        ("a,b,label", "1,2,run", "3,4,run_f", False),
        ("a,b,label", "1,2,run_fast", "3,4,run", False),
        ("a,b,label,time", "1,2,run,10:01", "3,4,run,1", True),
        ("note,label,a,b", ",run,1,2.25", '"one\ntwo\nthree",run,3,14.75', True),
    ],
)
def test_a_closed_file_keeps_its_last_row_unless_that_was_visibly_cut(write, series, header, row, last, kept):
    data = load(write("\n".join([header, *[row] * 20, last])), series(classes=("run", "run_fast")), 0)
    assert any("last line" in note for note in data.notes) != kept
    assert len(data.all) == 19 + (kept and "fast" not in last)


def test_a_file_that_ends_with_a_page_of_memory_was_cut_by_the_power(write, series):
    text = "label,a,b\n" + "run,1,22\n" * 453 + "run,1,123"
    assert (len(text), len(load(write(text), series(window=1), 0).all)) == (4096, 453)
