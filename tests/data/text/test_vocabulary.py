import pytest

from sampan.data import Vocabulary


def test_reserved_tokens_come_first_and_then_the_commonest():
    assert Vocabulary.build("abbccc", reserved=["a", "!"]).tokens == ("<unk>", "a", "!", "c", "b")


def test_tokens_beyond_the_limit_are_unknown():
    vocabulary = Vocabulary.build("abbccc", max_size=3)
    assert "a" not in vocabulary
    assert vocabulary.decode(vocabulary.encode("cabz")) == ["c", "<unk>", "b", "<unk>"]


def test_a_corpus_may_hold_the_unknown_token_itself():
    assert Vocabulary.build(["the", "<unk>", "<unk>"]).tokens == ("<unk>", "the")


@pytest.mark.parametrize("tokens", [[], ["a", "a"], ["a", 1]])
def test_tokens_must_be_distinct_strings(tokens):
    with pytest.raises(ValueError, match="a vocabulary"):
        Vocabulary(tokens)


def test_rare_tokens_can_be_left_out_and_are_counted_as_unknown():
    vocabulary = Vocabulary.build("aaabbc", reserved=["z"], min_count=2)
    assert vocabulary.tokens == ("<unk>", "z", "a", "b")
    assert vocabulary.count_unknown("abccd") == 3


def test_extending_keeps_every_number():
    vocabulary = Vocabulary.build("aab")
    assert vocabulary.extended("bbbbcdd").tokens == ("<unk>", "a", "b", "d", "c")
    assert vocabulary.extended("cdd", max_size=2).tokens == ("<unk>", "a", "b", "d")
    assert vocabulary.extended("cdd", max_size=1).tokens == vocabulary.tokens == ("<unk>", "a", "b")


def test_a_full_vocabulary_still_learns_and_an_empty_one_grows_as_it_would_be_built():
    full = Vocabulary.build("aaabbc", 4, reserved=["z"])
    assert Vocabulary.build([], reserved=["z"]).extended("aaabbc", 4).tokens == full.tokens
    assert full.tokens == ("<unk>", "z", "a", "b")
    assert Vocabulary(full.tokens).extended("aaaaddddeeeffg", 4).tokens == (*full.tokens, *"def")


def test_padding_is_not_decoded_as_a_word():
    with pytest.raises(IndexError, match="-100"):
        Vocabulary.build(map(str, range(200))).decode([5, -100])
