from sampan.tasks.memo import remembered


def test_only_short_words_are_remembered():
    calls = []
    count = remembered(lambda word: calls.append(word) or len(word))
    assert [count(word) for word in ["a", "b" * 1000] * 2] == [1, 1000] * 2
    assert calls == ["a", "b" * 1000, "b" * 1000]
