"""CoNLL, segmented Chinese, People's Daily and line-aligned files."""

import gzip

import pytest

from sampan.data import read_aligned, read_conll, read_lines, read_peoples_daily, read_segmented

CONLL = "# SYM O\n5 CD B-NP\n\nGo VB B-VP\n"


def conllu(*words):
    return "".join(f"{id}\t{form}\t_\tX" + "\t_" * 6 + "\n" for id, form in words)


@pytest.mark.parametrize(
    "content",
    [
        CONLL,
        CONLL.rstrip(),
        CONLL.replace(" ", "\t"),
        "\ufeff\n" + CONLL.replace(" ", "   ").replace("\n", " \r\n").replace("O \r", "O\r") + "\n",
        "-DOCSTART- -X- -X- O\n" + CONLL.replace("\n\n", "\n-DOCSTART-\n"),
    ],
    ids=["clean", "unterminated", "tabs", "padded", "document markers"],
)
def test_conll_columns_where_a_hash_is_a_token(write, content):
    assert list(read_conll(write(content, "a.txt"))) == [
        {"1": ["#", "5"], "2": ["SYM", "CD"], "3": ["O", "B-NP"]},
        {"1": ["Go"], "2": ["VB"], "3": ["B-VP"]},
    ]


def test_conll_tokens_may_hold_spaces(write):
    assert read_conll(write("New York\tB\n \tO\nis\tO\n"))["1"] == [["New York", " ", "is"]]
    assert read_conll(write("\u3000 O\n1\u00a0000 B\n"))["1"] == [["\u3000", "1\u00a0000"]]


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
def test_conllu_leaves_out_comments_ranges_and_empty_nodes(write, name):
    first = conllu(("1-2", "du"), (1, "de"), (2, "le"), (2.1, "is"), (3, "10 000"))
    sentences = read_conll(write(f"# text = du\n{first}\n# next\n{conllu((1, '#'))}", name))
    assert sentences["form"] == [["de", "le", "10 000"], ["#"]]
    assert sentences[1]["upos"] == ["X"]
    assert sentences.where(1).endswith("line 9")


def test_segmented_words_become_tagged_characters(write):
    sentences = read_segmented(write("迈向  新\u3000一九九八年\n\n的\n"))
    assert sentences["characters"] == [list("迈向新一九九八年"), ["的"]]
    assert sentences["tags"] == [list("BESBMMME"), ["S"]]
    assert sentences.where(1).endswith("line 3")


def test_peoples_daily_with_and_without_identifiers(write):
    text = "19980101-01-001-001/m  [中央/n 人民/n 电台/n]nt 的/u [香港/ns]ns\n\n[/w 1/2/m ]/w //w\n"
    first, second = read_peoples_daily(write(text))
    assert first == {
        "words": ["中央", "人民", "电台", "的", "香港"],
        "pos": ["n", "n", "n", "u", "ns"],
        "entities": ["B-nt", "I-nt", "L-nt", "O", "U-ns"],
    }
    assert (second["words"], second["entities"]) == (["[", "1/2", "]", "/"], ["O"] * 4)


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (read_conll, "a.txt", "a\nb O\nc O\n", "a.txt, line 1: expected 2 columns.* found 1"),
        (read_conll, "a.conllu", "# c\n1 a b\n", "line 2: expected 10 columns.*tabs"),
        (read_conll, "a.txt", "-DOCSTART- O\n", "a.txt holds no sentences"),
        (read_peoples_daily, "a.txt", "的/u\n的\n", "a.txt, line 2.*expected word/pos"),
        (read_peoples_daily, "a.txt", "[a/n b/n\n", "line 1.*'a' is never closed"),
        (read_peoples_daily, "a.txt", "a/n]nt\n", r"line 1.*no \[ opened"),
        (read_peoples_daily, "a.txt", "[a/n [b/n]nt\n", "line 1.*within another"),
    ],
)
def test_a_broken_corpus_is_named_with_the_line(write, read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(write(content, name))


def test_only_newlines_end_lines_and_blank_ones_are_kept(write):
    files = [write("a\u2028b\x0c\x85\n\n", "a.txt"), write(gzip.compress(b"c"), "b.gz")]
    lines = read_lines(files)
    assert lines["text"] == ["a\u2028b\x0c\x85", "", "c"]
    assert lines.where(2).endswith("b.gz, line 1")


def test_aligned_files_pair_blank_lines_too(write):
    pairs = read_aligned({"de": write("a\n\nc\n\n\n", "de"), "en": write("x\ny\nz", "en")})
    assert [(pair["de"], pair["en"]) for pair in pairs] == [("a", "x"), ("", "y"), ("c", "z")]


def test_aligned_files_must_match_one_by_one(write):
    one, two = write("a\n", "one"), write("a\nb\n", "two")
    with pytest.raises(ValueError, match=r"one has 1 and .*two has 2"):
        read_aligned({"source": [one, two], "target": [two, one]})
    with pytest.raises(ValueError, match="2 for source and 1 for target"):
        read_aligned({"source": [one, one], "target": two})


def test_a_header_over_conll_columns_is_no_token(write):
    body = "Go\tVB\non\tRP\n\n" * 10 + "word\tNN\n"
    expected = list(read_conll(write(body)))
    assert list(read_conll(write("Token\tner_tags\n" + body))) == expected
    with pytest.warns(UserWarning, match="line 1: the tag 'Wortart' occurs only here"):
        assert list(read_conll(write("Wort\tWortart\n" + body))) == expected
    assert read_conll(write("Text\tNNP\n" + body))["1"][0] == ["Text", "Go", "on"]
