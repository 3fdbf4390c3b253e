import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sampan.data import read_table

ROWS = [
    ["id", "text", "score"],
    ["1", "it's fine, really; isn't it", "4.5"],
    ["2", 'she said "no"\nand left', "1"],
    ["3", "café 很好", "3"],
]
CLEAN = {name: list(cells) for name, *cells in zip(*ROWS, strict=True)}


def saved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def fields(dataset):
    return {name: dataset[name] for name in dataset.names}


WAYS = {
    "clean": saved(),
    "byte-order mark": "\ufeff" + saved(quoting=csv.QUOTE_ALL),
    "crlf": saved().replace("\n", "\r\n"),
    "doubled returns": saved(lineterminator="\r\r\n"),
    "no final newline": saved().rstrip(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "bars": saved(delimiter="|"),
    "declared delimiter": "sep=^\n" + saved(delimiter="^"),
    "blank rows": saved([[], ROWS[0], ["", "", ""], ROWS[1], [" "], *ROWS[2:], [], []]),
    "title": saved([["Reviews of March"], [], *ROWS]),
    "padded title": saved([["Reviews, 2024", "", ""], ["", "", ""], *ROWS], delimiter=";"),
    "title that is a column's name": saved([["Text"], *ROWS]),
    "trailing empty columns": saved([[*row, "", ""] for row in ROWS]),
    "trailing delimiter under the header": saved([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "padded names": saved([[" id", "text  ", " score "], *ROWS[1:]]),
    "spaces after commas": saved(delimiter="^", quoting=csv.QUOTE_ALL).replace("^", ", "),
}


@pytest.mark.parametrize("columns", [(), ("TEXT",)])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_gives_the_clean_table(write, way, columns):
    assert fields(read_table(write(WAYS[way]), columns=columns)) == CLEAN


def test_utf16_and_gzip(write):
    path = write(gzip.compress(saved(delimiter="\t").encode("utf-16")), "a.txt.gz")
    assert fields(read_table(path, encoding="utf-16")) == CLEAN


def test_a_row_knows_the_line_where_it_begins(write):
    path = write("sep=,\nTitle\n\n" + saved())
    table = read_table(path)
    assert [table.where(k) for k in range(3)] == [f"{path}, line {line}" for line in (5, 6, 8)]


def test_what_the_csv_module_writes_comes_back(write):
    cells = st.text('ab ,;|\n"', max_size=6).filter(lambda cell: not cell.startswith(" "))

    @given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
    def check(pairs, delimiter):
        rows = [[str(number), *pair] for number, pair in enumerate(pairs)]
        path = write(saved([["id", "left", "right"], *rows], delimiter=delimiter))
        assert [list(row.values()) for row in read_table(path, columns=["left"])] == rows

    check()


def test_words_for_missing_values_stay_text(write):
    table = read_table(write("text,label\nnull,NA\nNone,nan\n007,N/A\n"), columns=["text"])
    assert fields(table) == {"text": ["null", "None", "007"], "label": ["NA", "nan", "N/A"]}


@pytest.mark.parametrize(
    "texts",
    [
        ["one of them", '"two of them', "three of them"],
        ['"one of them', "two of them", "three of them"],
        ['"one of them', "two of them", 'three of them"'],
        ['"one" of them', "two of them", "three of them"],
    ],
)
def test_a_lone_quote_in_tsv_joins_no_rows(write, texts):
    path = write("".join(f"{text}\t{k}\n" for k, text in enumerate(texts)) + "\n", "a.tsv")
    assert fields(read_table(path)) == {"1": texts, "2": ["0", "1", "2"]}


def test_tsv_may_quote_a_line_break(write):
    table = read_table(write('text\tlabel\n"two\nlines"\t1\nplain\t0\n'))
    assert table["text"] == ["two\nlines", "plain"]


def test_spaces_and_apostrophes_are_never_syntax(write):
    texts = ["'tis a dog 's life", "rock 'n' roll is it", "it 's ' all ' so"]
    assert read_table(write("".join(f"{text},1\n" for text in texts)))["1"] == texts


def test_a_cell_may_be_very_long_and_the_csv_module_is_left_as_it_was(write):
    limit, long = csv.field_size_limit(), "word,\n" * 250_000
    assert read_table(write(saved([ROWS[0], ["1", long, "2"]])))["text"] == [long]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("content", "names", "count"),
    [
        ("1,31,2.5\n1,32,3\n", ["1", "2", "3"], 2),
        ("NA,31\n1,32\n2,33\n", ["1", "2"], 3),
        ("good\tpos\nbad\tneg\nfine\tpos\n", ["1", "2"], 3),
        ("question\twhy\nanswer\tso\nquestion\thow\n", ["1", "2"], 3),
        ("Go.\tGeh.\nI am here now.\tIch bin jetzt hier.\n", ["1", "2"], 2),
        (",year,2019\n0,2001,5\n1,2002,6\n", ["1", "year", "2019"], 2),
        ("sunspots\n5\n11\n", ["sunspots"], 2),
        ("# From the observatory\nvalue\n5\n11\n", ["value"], 2),
        ("Sunspots by year\n\nvalue\n5\n11\n", ["value"], 2),
        ("value\n1,5\n2,5\n", ["value"], 2),
        ("a;b\n1,5;2,5\n3,5;4,5\n", ["a", "b"], 2),
        ("1,5;2,5\n3,5;4,5\n", ["1", "2"], 2),
    ],
)
def test_a_header_is_told_from_an_example(write, content, names, count):
    table = read_table(write(content), columns=["question", "value"])
    assert (table.names, len(table)) == (names, count)


def test_a_doubtful_header_is_announced_and_can_be_settled(write):
    path = write("english,german\nI am here now.,Ich bin jetzt hier.\n")
    with pytest.warns(UserWarning, match="a.csv, line 1 is taken for the header"):
        assert read_table(path).names == ["english", "german"]
    assert len(read_table(path, columns=["English"])) == 1
    assert len(read_table(path, header=True)) == 1
    assert len(read_table(path, header=False)) == 2
    assert read_table(write("2019,2020\n1,2\n"), header=True).names == ["2019", "2020"]


def test_skipping_more_than_a_title_is_announced(write):
    path = write("Exported,today\n" + saved())
    with pytest.warns(UserWarning, match="above the header on line 2 is skipped"):
        assert fields(read_table(path, columns=["text"])) == CLEAN


def test_in_a_lone_column_a_blank_line_is_an_empty_cell(write):
    table = read_table(write('text\nwell, well\n\n"a\nb"\n\n'), columns=["text"])
    assert table["text"] == ["well, well", "", "a\nb"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nfine,1\nwell, well,0\n", "line 3: .* 2 cells, but this row has 3.*quotes"),
        ("text,label\nfine,1\nbroken\nline,0\n", "line 3: .* 2 cells, but this row has 1"),
        ("A title\n1,2\n3,4\n", "line 1: most rows have 2 cells"),
        ('text,label\nfine,1\n"open,0\nmore,1\n', "line 3: a quote .* never closed"),
        ('text,label\n"Jaws" bites,0\n', "line 2: a quote .* closes within a cell"),
        ("text,label\n", "a.csv has a header on line 1, but no rows"),
        ("text,label\na,1\ntext,label\nb,0\nc,2\n", "line 3 repeats the header"),
        (",,\n,,\n", "a.csv holds only empty cells"),
        ('{"a": 1}\n\n{"a": 2,}\n', "a.csv, line 3: .* at character 9"),
        ('{"a": 1}\n[1]\n', "line 2: this is not an object"),
        ('[\n {"a": 1}\n]\n', r"line 1: .*without \[ \]"),
        ('{"a": "\\ud83d"}\n', "line 1: .* half a character"),
        pytest.param('{"a": ' + "[" * 100_000, "line 1: .* nested too deeply", id="deep"),
    ],
)
def test_a_broken_table_is_named_with_the_line_and_the_cause(write, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(write(content), columns=["text", "label"])


def test_json_values_stay_as_they_are(write):
    table = read_table(write('{"a": "\\ud83d\\ude00", "b": [1]}\n\n{"c": 2.5, "a": "x"}', "a.txt"))
    assert fields(table) == {"a": ["😀", "x"], "b": [[1], None], "c": [None, 2.5]}
    assert table.where(1).endswith("line 3")


def test_several_files_may_differ_in_order_and_case_but_not_in_columns(write):
    first, second = write("self,n\nx,1\n"), write("N;Self\n2;y\n", "b.csv")
    assert fields(read_table([first, second])) == {"self": ["x", "y"], "n": ["1", "2"]}
    with pytest.raises(ValueError, match=r"c.csv, line 2: the fields are self, m, but before"):
        read_table([first, write("self,m\nz,3\n", "c.csv")])


@pytest.mark.parametrize("cells", [["", "w3 w4", ""], ["", ""]])
def test_a_lone_column_keeps_quoted_empty_cells_at_its_ends(write, cells):
    path = write(saved([["text"], *zip(cells)]) + "\n")
    assert read_table(path, columns=["text"])["text"] == cells


def test_a_header_may_share_a_name_with_a_class(write):
    path = write("text,label\na b,label\nc d,label\ne f,price\n")
    assert read_table(path, columns=["text", "label"])["label"] == ["label", "label", "price"]


def test_a_numbered_name_hides_no_other_column(write):
    table = read_table(write("a,a,a (2)\n1,2,3\n"))
    assert [table[name] for name in table.names] == [["1"], ["2"], ["3"]]


def test_the_numbers_that_pandas_writes_as_a_header_are_no_row(write):
    table = read_table(write(",0,1\n0,5.5,7\n1,6.5,8\n"))
    assert fields(table) == {"index": ["0", "1"], "0": ["5.5", "6.5"], "1": ["7", "8"]}
    assert len(read_table(write(",0\ngood fun,1\nso dull,0\n"))) == 3


def test_a_name_over_dates_in_words_is_a_header(write):
    table = read_table(write("Month,2019\nJan 2020,5\nFeb 2020,6\n"))
    assert (table.names, len(table)) == (["Month", "2019"], 2)
