import csv
import io
import json

import pytest

from sampan.data import read_labelled
from sampan.data.text.labelled import read_with_roles

TEXTS = [
    "good fun , well made",
    "a dull , long film",
    "1 of the best",
    "bad from start to end",
    "it 's a joy",
    "never again , thanks",
]
LABELS = ["good", "bad"] * 3
MODEL = {"known_text": ["review"], "known_label": ["label"], "known_classes": ["good", "bad"]}


def lines(form, header=""):
    rows = enumerate(zip(TEXTS, LABELS, strict=True), 1)
    return header + "".join(
        form.format(n=n, text=text, label=label, quoted=json.dumps(text)) + "\n"
        for n, (text, label) in rows
    )


def predicted(path, **options):
    found = read_with_roles(path, need_labels=False, **MODEL | options)
    assert len(found.inputs) == len(found.examples)
    return [text for (text,) in found.examples["texts"]]


FILES = {
    "stsa.binary.train": lines("{label} {text}"),
    "spaced.csv": lines("{label} {text}"),
    "headed.txt": lines("{label}  {text}\n", "Label Text\n"),
    "fasttext.txt": lines("__label__{label} {text}"),
    "fasttext-tab.tsv": lines("__label__{label}\t{text}"),
    "fasttext-last.txt": lines("{text} __label__{label}"),
    "label-first.txt": lines("{label}\t{text}"),
    "label-last.csv": lines("{text}\t{label}"),
    "no-header.csv": lines("{label},{quoted}"),
    "no-header.data": lines("{quoted},{label}"),
    "padded.data": lines("{label}, {quoted}"),
    "numbered.tsv": lines("{n}\t2024-01-0{n}\t{label}\t{text}"),
    "named.csv": lines("{label},{quoted}", "label,review\n"),
    "shouted.txt": lines(" {label} ; {text}", "Export\n\nLABEL ; Review\n"),
    "extras.csv": lines("{n},2024-01-01,{quoted},{label},en", "id,date,text,class,lang\n"),
    "foreign.csv": lines("{n};01.01.2024;u{n};{text};{label};", "Nr;Tag1;Wer;Satz;Urteil;Notiz\n"),
    "objects.json": lines('{{"id": {n}, "sentence": {quoted}, "label": "{label}"}}'),
}


@pytest.mark.parametrize("options", [{}, MODEL], ids=["training", "evaluation"])
@pytest.mark.parametrize("name", FILES)
def test_every_layout_is_recognised_without_options(write, name, options):
    found = read_with_roles(write(FILES[name], name), **options)
    assert found.examples["texts"] == [(text,) for text in TEXTS]
    assert found.examples["labels"] == [(label,) for label in LABELS]


@pytest.mark.filterwarnings("ignore:.*first word is taken for a label")
@pytest.mark.filterwarnings("ignore:.*split into columns")
@pytest.mark.parametrize("name", [name for name in FILES if name != "headed.txt"])
def test_labels_never_reach_the_text_at_prediction(write, name):
    assert predicted(write(FILES[name], name)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", lines("{text}")),
        ("plain.csv", lines("{text}")),
        ("quoted.csv", lines("{quoted}")),
        ("one-column.csv", lines("{text}", "Review\n")),
        ("titled.csv", lines("{quoted}", "March\n\nreview\n")),
        ("no-label.csv", lines("{n},{quoted}", "id,review\n")),
        ("empty-label.csv", lines(",{quoted}", "label,review\n")),
        ("other-names.txt", lines("{n},{quoted}", "Nr,Satz\n")),
        ("numbered.tsv", lines("{n}\t{text}")),
        ("objects.jsonl", lines('{{"body": {quoted}}}')),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
@pytest.mark.filterwarnings("ignore:.*other-names.txt.*split into columns")
def test_unlabelled_input_gives_one_text_a_row(write, name, content):
    assert predicted(write(content, name)) == TEXTS


@pytest.mark.parametrize(
    "texts",
    [
        ["good film", "", "bad film", "so so", " ", ""],
        ["Well, no", "Yes, please", "Oh, dear", "Hm, fine", "Ah, well"],
        ["Comment, please", "Well, no"],
        ["great", "awful", "review", "comment, anyone"],
        ['"open quote', "next line", 'closed"'],
        ["{not json}", "[1] a note"],
        ["很好,下次再来"],
        ["review"],
    ],
    ids=lambda texts: texts[0],
)
@pytest.mark.filterwarnings("ignore:.*is taken for text")
def test_plain_lines_are_taken_whole(write, texts):
    assert predicted(write("\n".join(texts) + "\n", "a.txt")) == [text.strip() for text in texts]


def test_a_doubtful_first_word_or_line_is_announced_and_can_be_settled(write):
    few = write("good film\nbad film\n", "few.txt")
    with pytest.warns(UserWarning, match="first word is taken for text.*format=label-text"):
        assert predicted(few) == ["good film", "bad film"]
    assert predicted(few, format="label-text") == ["film", "film"]

    many = write("good film\nbad film\n" * 3 + "\n", "many.txt")
    with pytest.warns(UserWarning, match="first word is taken for a label.*format=text"):
        assert predicted(many) == ["film"] * 6 + [""]
    assert predicted(many, format="text")[0] == "good film"

    headed = write("review\nso so\n", "headed.txt")
    with pytest.warns(UserWarning, match="not a header.*format=table"):
        assert predicted(headed) == ["review", "so so"]
    assert predicted(headed, format="table") == predicted(headed, text=["review"]) == ["so so"]


def test_a_models_column_numbers_hold_only_in_the_same_layout(write):
    numbers = {"known_text": ["1"], "known_label": ["3"]}
    assert predicted(write(lines("{text}\tsome other {n}\t{label}")), **numbers) == TEXTS
    assert predicted(write(lines("{n}\t{text}\t2024")), **numbers) == TEXTS


def test_pairs_by_their_usual_names_or_as_chosen(write):
    path = write("premise,hypothesis,genre,gold_label\na b,c d,news,yes\ne f,g h,talk,no\n")
    found = read_with_roles(path)
    assert (found.text, found.label) == (("premise", "hypothesis"), ("gold_label",))
    found = read_with_roles(path, text=["2", "PREMISE"], label=["genre"])
    assert found.examples[0] == {"texts": ("c d", "a b"), "labels": ("news",)}
    with pytest.raises(ValueError, match=r"a.txt: expected 2 text columns"):
        read_with_roles(write("a b\n", "a.txt"), need_labels=False, known_text=found.text)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,text,a,b\n1,x,1,1\n2,y,0,1\n3,z,0,0\n", {}),
        ("text,a,b,c\nx,TRUE,yes,1\ny,FALSE,yes,1\nz,FALSE,no,1\n", {"label": ["a", "b"]}),
        ('text,labels\nx,"[""a"", ""b""]"\ny,[\'b\']\nz,[]\n', {}),
        ("text,tags\nx,a | b|a\ny,b\nz,[]\n", {"separator": "|"}),
        ("text,one,two\nx,a,b\ny,,b\nz,[],\n", {"label": ["one", "two"]}),
        ('{"text":"x","tags":["a","b"]}\n{"text":"y","tags":"b"}\n{"text":"z","tags":[]}', {}),
    ],
)
def test_several_labels_a_row(write, content, options):
    assert read_with_roles(write(content), **options).examples["labels"] == [("a", "b"), ("b",), ()]


def test_fasttext_lines_may_have_several_labels(write):
    found = read_with_roles(write("__label__a __label__b x y\n__label__b z\n", "a.txt"))
    assert list(found.examples) == [
        {"texts": ("x y",), "labels": ("a", "b")},
        {"texts": ("z",), "labels": ("b",)},
    ]


def test_an_empty_text_is_an_example_and_no_word_means_missing(write):
    found = read_with_roles(write("text,label\nnull,NA\n,None\n"))
    assert found.examples["texts"] == [("null",), ("",)]
    assert found.examples["labels"] == [("NA",), ("None",)]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "text,label\nx,1\n\ny, \n", {}, "a.csv, line 4: the label is empty"),
        ("a.jsonl", '{"text":"x","label":0}\n{"text":"y"}', {}, "line 2: the label is empty"),
        ("a.txt", "__label__a x\n__label__b y\nz\n", {}, "line 3: the label is empty"),
        ("a.csv", "text,a,b\nx,1,0\ny,0,1\nz,1,\n", {}, "line 4, column 'b': expected 0 or 1"),
        ("a.txt", lines("{text}"), {}, "a.txt has no labels.*format=label-text"),
        ("a.csv", "label,text\n1,\n0,\n", {}, "every text is empty"),
        ("a.csv", "text\nx y\n", {}, "label column is not evident.*--label"),
        ("a.tsv", "".join(f"{n}\tx {n}\n" for n in range(20)), {}, "label column is not evident"),
        ("a.csv", "text,class,topic\nx,a,c\ny,b,d\n", {}, "could be 'class' or 'topic'.*--label"),
        ("a.csv", "label,head,story\n1,a b,c d\n0,e f,g h\n", {}, "'head' or 'story'.*--text"),
        ("a.csv", "label,text,text\n1,a,b\n", {}, r"'text \(2\)' or 'text \(3\)'"),
        ("a.csv", "label,text\n1,a\n", {"text": ["body"]}, "a.csv has no column 'body'"),
        ("a.csv", "label,text\n1,a\n", {"text": "1", "label": "label"}, "both text and label"),
        ("a.csv", "label,text\n1,a\n", {"format": "xml"}, "one of table, label-text, text"),
        ("a.csv", "label,text\n1,a\n", {"format": "text"}, "labels are needed"),
    ],
)
def test_what_is_missing_or_ambiguous_is_refused(write, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_with_roles(write(content, name), **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [("Total,10", "'10' occurs only here"), ("fine,1.0", "'1.0' is much like '1'")],
)
def test_a_stray_label_is_kept_and_pointed_at(write, row, message):
    path = write("text,label\n" + "yes yes,1\nno no,0\n" * 10 + row)
    with pytest.warns(UserWarning, match=f"a.csv, line 22: the label {message}"):
        assert len(read_with_roles(path).examples) == 21


def test_a_large_gb18030_export_with_cells_of_several_lines(write):
    rows = [(n, f'第{n}单:很好吃,\n"下次"再来𠀀', "好差"[n % 2]) for n in range(50_000)]
    text = io.StringIO()
    csv.writer(text).writerows([("编号", "评论", "标签"), *rows])
    path = write(text.getvalue().encode("gb18030"))
    with pytest.raises(ValueError, match=r"a.csv, line 1: .*--encoding"):
        read_with_roles(path)
    examples = read_labelled(path, encoding="gb18030")
    assert examples["texts"] == [(review,) for _, review, _ in rows]
    assert examples["labels"] == [(label,) for *_, label in rows]
    assert examples.where(49_999).endswith("line 100000")


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("a b,question,tweet\nc d,praise,email\n" * 15, "2"),
        ("a b,question,tweet\nc d,praise,email\n" * 15, "kind"),
        ("a b,question,tweet\nc d,praise,email\n", "kind"),
    ],
    ids=["by number", "by name", "too short to show classes"],
)
def test_values_that_are_usual_names_do_not_outdo_the_header(write, content, label):
    rows = [f"{n} {row}\n" for n, row in enumerate(content.splitlines())]
    found = read_with_roles(write("text,kind,channel\n" + "".join(rows)), label=label)
    assert (found.text, found.label, len(found.examples)) == (("text",), ("kind",), len(rows))


def test_an_unknown_name_over_one_column_is_announced_and_can_be_settled(write):
    path = write("feedback\nw1 w2\nw3 w4\n")
    with pytest.warns(UserWarning, match="line 1 is taken for text.*--text 'feedback'"):
        assert len(predicted(path)) == 3
    assert predicted(path, text="feedback") == ["w1 w2", "w3 w4"]


def test_lines_that_split_evenly_are_announced_and_can_be_settled(write):
    texts = [f"w{n} w2,ok" for n in range(5)]
    path = write("\n".join(texts), "a.txt")
    with pytest.warns(UserWarning, match="split into columns at ','.*format=text"):
        assert predicted(path) == [text.removesuffix(",ok") for text in texts]
    assert predicted(path, format="text") == texts

    chinese = write("好吃,很快\n难吃,太慢了\n不错,下次再来\n一般,还行\n很好,推荐\n", "b.txt")
    with pytest.warns(UserWarning, match="split"), pytest.raises(ValueError, match="format=text"):
        predicted(chinese)


def test_a_question_above_a_column_of_answers_is_a_header(write):
    rows = "".join(f"text number {n},{'ab'[n % 2]}\n" for n in range(20))
    with pytest.warns(UserWarning, match="line 1 is taken for the header"):
        read = read_with_roles(write(f"What did you think of it?,Overall verdict\n{rows}"))
    assert (len(read.examples), read.label) == (20, ("Overall verdict",))


def test_a_first_row_with_a_label_of_its_own_is_left_out_as_a_header(write):
    path = write("Feedback,Mood\n" + "great,pos\nawful,neg\n" * 3 + "hm,odd\nok,pos\n")
    with pytest.warns(UserWarning, match="line 1: the label 'Mood' occurs only here.*header"):
        assert len(read_with_roles(path, text="1", label="2").examples) == 8
    assert len(read_with_roles(path, text="Feedback", label="Mood").examples) == 8


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ("['food' 'price']", ("food", "price")),
        ("['a b'\n \"it's\"]", ("a b", "it's")),
        ("[ 3 12]", ("3", "12")),
        ("[np.str_('food'), np.int64(2)]", ("food", "2")),
        ("['food, drink', u'price', ]", ("food, drink", "price")),
        (r'["a\/b", "\ud83d\ude00"]', ("a/b", "\N{GRINNING FACE}")),
        ("[draft]", ("[draft]",)),
        ("[10-20]", ("[10-20]",)),
    ],
)
def test_a_list_of_labels_is_read_however_it_was_printed(write, cell, labels):
    text = io.StringIO()
    csv.writer(text).writerows([("text", "label"), ("good fun", cell)])
    assert read_labelled(write(text.getvalue()))["labels"] == [labels]


def test_a_closed_range_among_half_open_ones_is_one_label(write):
    path = write('text,label\nso cheap,"[0,10]"\nvery dear,"(10,20]"\n')
    assert read_labelled(path)["labels"] == [("[0,10]",), ("(10,20]",)]


def test_unknown_names_over_label_lines_are_left_out_as_a_header(write):
    with pytest.warns(UserWarning, match="line 1: the label 'Urteil' occurs only here.*header"):
        examples = read_labelled(write(lines("{label} {text}", "Urteil Satz\n"), "a.txt"))
    assert examples["labels"] == [(label,) for label in LABELS]
