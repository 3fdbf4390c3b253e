import gzip
import io
import sys
import zipfile

import pytest

from sampan.data.text import read_text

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
