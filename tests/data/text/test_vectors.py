import gzip
import tracemalloc

import numpy as np
import pytest

from sampan.data import Vectors, Vocabulary, read_vectors

TOKENS = ["the", "café", "1990"]
# As bytes, these numbers hold spaces and newlines, at a vector's start and end too.
ARRAY = np.frombuffer(b"\n \n?  \n@ \n \n" * 3, "<f4").reshape(3, 3) * np.float32([[1], [2], [-4]])


def text(tokens=TOKENS, array=ARRAY, gap=" ", end="\n"):
    rows = zip(tokens, array.tolist(), strict=True)
    return "".join(gap.join([token, *map(repr, row)]) + end for token, row in rows).encode()


def binary(tokens=TOKENS, array=ARRAY, end=b""):
    rows = zip(tokens, array.astype("<f4"), strict=True)
    entries = (token.encode() + b" " + row.tobytes() + end for token, row in rows)
    return b"%d %d\n" % array.shape + b"".join(entries)


FORMS = {
    "glove": text(),
    "word2vec": b"3 3\n" + text(end=" \n"),
    "windows": b"\xef\xbb\xbf3 3\r\n" + text(end="\r\n") + b"\r\n",
    "tabs": text(gap="\t").rstrip(),
    "binary": binary(),
    "binary with newlines": binary(end=b"\n"),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_vectors(write, form, zipped):
    path = write(gzip.compress(FORMS[form]), "v.gz") if zipped else write(FORMS[form], "v")
    tokens, array = read_vectors(path)
    assert tokens == TOKENS
    np.testing.assert_array_equal(array, ARRAY, strict=True)
    tokens, array = read_vectors(path, keep=Vocabulary(["<unk>", "1990", "Café"]))
    assert tokens == TOKENS[1:]
    np.testing.assert_array_equal(array, ARRAY[1:])


@pytest.mark.parametrize("token", [". . .", ".\u00a0.\u00a0.", "route 66", "\x85", "at a@b.com"])
def test_a_token_may_hold_spaces_even_on_the_first_line(write, token):
    tokens, array = read_vectors(write(f"{token} 0.5 2\nb 3 4\n"))
    assert (tokens, array.tolist()) == ([token, "b"], [[0.5, 2], [3, 4]])


def test_the_first_of_two_vectors_for_a_token_counts(write):
    tokens, array = read_vectors(write("3 1\na 1\nb 2\na 3\n"))
    assert (tokens, array.tolist()) == (["a", "b"], [[1], [2]])


@pytest.mark.parametrize("form", [text, binary])
def test_a_large_file_is_streamed(write, form):
    tokens = [f"{n:0400}" for n in range(40_000)]
    array = np.arange(80_000, dtype=np.float32).reshape(-1, 2)
    path = write(form(tokens, array))
    tracemalloc.start()
    try:
        found = read_vectors(path, keep=tokens[::100])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found.tokens == tokens[::100]
    np.testing.assert_array_equal(found.array, array[::100])
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v", b"", "v is empty"),
        ("v", b"just some words\n", "line 1: expected a token and its numbers"),
        ("v", b"a 1 2\nb 1 2\nc 1\n", "line 3: expected a token and 2 numbers, but found 1"),
        ("v", b"a 1 2\nb 1 2\nc 0.5 1 2\n", "line 3: expected a token and 2 numbers, but found 3"),
        ("v", b"2 3\nfirst 0.5 0.5\nsecond 0.5 0.5\n", "line 2: expected a token and 3 numbers"),
        ("v", b"a 1 2\nb 1 2\nc 1 x\n", "line 3: expected 2 finite numbers after 'c'"),
        ("v", b"a 1 2\nb nan 1e99\n", "line 2: expected 2 finite numbers after 'b'"),
        ("v", b"a 1 2\rb 3 4\r", "line 1: lines must end with LF or CRLF"),
        ("v", b"a 1 2\ncaf\xe9 3 4\n", "line 2: .* is not utf-8 text"),
        ("v", b"4 3\n" + text(), "claims 4 vectors, but the file holds 3"),
        ("v", b"2 3\n" + text(), "claims 2 vectors, but the file holds 3"),
        ("v", binary()[:-2], "vector 3: the file is cut short"),
        ("v", b"3000000000 300\n" + binary()[4:], "claims 3,000,000,000 vectors .* cannot hold"),
        ("v.gz", gzip.compress(b"999999 300\na 1 2"), "claims 999,999 vectors .* cannot hold"),
        ("v", b"1 99999999999\na 1", "of 99,999,999,999 numbers"),
        ("v.gz", gzip.compress(binary())[:-9], "not a whole gzip file"),
        ("glove.zip", b"PK\x03\x04", "zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_place_and_the_cause(write, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_vectors(write(content, name))


def test_another_encoding_can_be_named(write):
    path = write("你好 1 2\n".encode("gb18030"))
    assert read_vectors(path, encoding="gb18030").tokens == ["你好"]
    with pytest.raises(ValueError, match="cannot be read as utf-16"):
        read_vectors(path, encoding="utf-16")


def test_a_table_fills_its_gaps_from_the_distribution_of_what_was_found():
    vectors = Vectors(["the", "US", "us", "unused"], np.float32([[9, 0], [11, 4], [0, 0], [0, 0]]))
    vocabulary = Vocabulary(["The", "US", *map(str, range(4000))])
    table, found = vectors.table_for(vocabulary)
    assert (found, table.dtype, table[:2].tolist()) == (2, np.float32, [[9, 0], [11, 4]])
    np.testing.assert_allclose([table.mean(0), table.std(0)], [[10, 2], [1, 2]], atol=0.1)
    np.testing.assert_array_equal(vectors.table_for(vocabulary)[0], table)
    assert not np.array_equal(vectors.table_for(vocabulary, seed=1)[0], table)
    with pytest.raises(ValueError, match="none of the vocabulary's tokens"):
        vectors.table_for(Vocabulary(["other"]))
