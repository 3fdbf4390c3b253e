import gzip
import io
import random
import sys
import unicodedata
import zipfile
from pathlib import Path

import pytest

import sampan
from sampan.data.files import normalized, read_text

TEXT = "café au lait\n\n你好\n"


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("plain.txt", TEXT.encode(), "utf-8"),
        ("bom.txt", TEXT.encode("utf-8-sig"), "utf-8"),
        ("crlf.txt", TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        ("cr.txt", TEXT.replace("\n", "\r").encode(), "utf-8"),
        ("all.txt.gz", gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig")), "utf-8"),
        ("wide.txt", TEXT.encode("utf-16"), "utf-16"),
        ("chinese.txt", TEXT.encode("gb18030"), "gb18030"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert read_text(tmp_path / name, encoding) == TEXT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "a.txt is empty"),
        ("a.txt", b"fine\n" * 9999 + b"caf\xe9\n", "a.txt, line 10000: the byte 0xe9 .*--encoding"),
        ("a.txt", "wide".encode("utf-16"), "a.txt, line 1: .*--encoding"),
        ("a.txt", "wide".encode("utf-16-le"), "a.txt, line 1: .*NUL.*--encoding"),
        ("a.gz", b"plain text", "a.gz is not a whole gzip file"),
        ("a.gz", gzip.compress(TEXT.encode())[:-12], "a.gz is not a whole gzip file"),
    ],
    ids=["empty", "blank", "latin-1", "utf-16", "utf-16-le", "not-gzip", "cut-gzip"],
)
def test_a_file_without_readable_text_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / name)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "no text encoding called"), ("hex", "no text encoding"), ("utf-16", "not utf-16")],
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    (tmp_path / "a.txt").write_bytes(b"text")
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "a.txt", encoding)


@pytest.mark.parametrize(
    ("content", "encoding", "line"),
    [
        (b"a\rb\rcaf\xe9\r", "utf-8", 3),
        (b"\xef\xbb\xbfa\n\n\xe9", "utf-8-sig", 3),
        ("\u4e0a\r\n\u4e0a\r\n".encode("utf-16") + b"\x00\xdc", "utf-16", 3),  # 上 holds 0x0a
    ],
)
def test_a_bad_byte_is_placed_by_decoded_lines(write, content, encoding, line):
    with pytest.raises(ValueError, match=f"a.csv, line {line}: .*--encoding"):
        read_text(write(content), encoding)


def test_a_workbook_or_an_archive_is_called_what_it_is(write):
    with zipfile.ZipFile(path := write(b"", "a.xlsx"), "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(ValueError, match=r"a.xlsx is not text but a workbook.*save it as CSV"):
        read_text(path, "latin-1")
    with pytest.raises(ValueError, match=r"a.csv is not text but compressed with gzip"):
        read_text(write(gzip.compress(b"text")))


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("gb18030"))))
    assert read_text("-", "gb18030") == TEXT
    with pytest.raises(ValueError, match="standard input is empty"):
        read_text("-")


AWKWARD = "\u0301\u0316\u0327\u0344\u0f73\u0f71\uff9e\u3099\U0001d165\U0001d15e\u0b3e\u200d\u2260"


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC"])
def test_normal_forms_are_pythons_own(form):
    rng = random.Random(0)
    for _ in range(200):
        runs = ["".join(rng.choices(AWKWARD, k=rng.randrange(90))) for _ in range(3)]
        text = "".join(rng.choice("a \u1ead\uff76\u1100\u0b47\ufdfa") + run for run in runs)
        assert normalized(form, text) == unicodedata.normalize(form, text)


def test_no_long_run_of_marks_is_left_for_python_to_sort(monkeypatch):
    normalize, combining, given = unicodedata.normalize, unicodedata.combining, []
    everything = map(chr, range(sys.maxunicode + 1))
    marks = [x for x in everything if combining(normalize("NFKD", x)[0])]
    monkeypatch.setattr(
        unicodedata, "normalize", lambda form, text: given.append(text) or normalize(form, text)
    )
    normalized("NFKC", "a" + "".join(marks) * 2)
    assert max(map(len, given[:-1])) == 1
    assert unicodedata.is_normalized("NFKD", given[-1])


def test_all_text_is_normalized_in_that_way():
    sources = Path(sampan.__file__).parent.rglob("*.py")
    assert [x.name for x in sources if b"unicodedata.normalize(" in x.read_bytes()] == ["files.py"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_stray_carriage_return_ends_no_line_and_no_row(tmp_path, end):
    (path := tmp_path / "a.csv").write_bytes(f"text,label{end}one\rmore,a{end}two,b{end}".encode())
    assert list(sampan.data.read_lines(path)["text"]) == ["text,label", "one more,a", "two,b"]
    assert list(sampan.data.read_table(path, header=True)["text"]) == ["one more", "two"]
