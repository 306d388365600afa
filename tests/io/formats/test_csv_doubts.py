"""A file that is not written as it is read draws a warning, whose remedy gives the right rows."""

import pytest
from format_files import outcome, read, save

import feedline as fl

SPARK_PART = "part-0000{}-fede55fd-c34e-4257-b343-411e1c75ba27-c000.csv"


def warning_of(path, **options):
    with pytest.warns(fl.FeedlineWarning) as caught:
        outcome(path, **options)
    (message,) = {str(each.message) for each in caught}
    return message


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("a.csv", r'"she said \"hi\" twice"', 'she said "hi" twice'),
        ("a.csv", r'"\"\""', '""'),
        ("a.csv", r'"5\""', '5"'),
        ("a.tsv", r'"she said \"hi\" twice"', 'she said "hi" twice'),
        (SPARK_PART.format(0), r'"C:\\a,b"', r"C:\a,b"),
    ],
)
def test_a_backslash_as_escape(tmp_path, name, cell, value):
    delimiter = "\t" if name.endswith("tsv") else ","
    path = save(tmp_path / name, f"n|a\n1|{cell}\n2|{cell}\n".replace("|", delimiter))
    assert r'pass escape="\\"' in warning_of(path)
    assert read(path, escape="\\") == [{"n": 1, "a": value}, {"n": 2, "a": value}]


@pytest.mark.parametrize(
    ("cell", "remedy"), [(r'"5\""', r'escape="\\\\"'), ('"open', "pass quote=False")]
)
def test_a_bad_record_names_the_quoting_that_may_explain_it(tmp_path, cell, remedy):
    with pytest.raises(fl.DataError, match=f"line 2: a quote is never closed. .*{remedy}"):
        read(save(tmp_path / "a.csv", f"n,a\n1,{cell}\n"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("late", "problem"),
    [
        (['"Hi," she said'], "goes on after its closing quote"),
        (['"It opens here', "plain", 'and ends here"'], "joins 3 lines"),
        (['"A whole sentence."'], "has no need of"),
    ],
)
def test_stray_quotes_beyond_every_sample(tmp_path, late, problem):
    texts = ["x" * 1000] * 2200 + late
    path = save(tmp_path / "a.tsv", "a\tn\n" + "".join(f"{text}\t1\n" for text in texts))
    pipeline = fl.read(path)
    with pytest.warns(fl.FeedlineWarning, match=f"{problem}.*Pass quote=False"):
        pipeline.count()
    assert [row["a"] for row in read(path, quote=False)] == texts


@pytest.mark.parametrize(
    "text",
    [
        "ham\tSee you at five\nspam\tWin now\nham\tOk\n",
        "Ada,36\nBo,5\nCy,41\n",
        "cat/1.jpg,cat\ndog/22.jpg,dog\n",
        "start,2024-01-02\nstop,2024-03-04\n",
        "yes,true\nno,false\n",
        "The cat sat down.\tfr\nIt rained all day!\tde\n",
    ],
)
def test_a_first_line_that_is_a_row(tmp_path, text):
    path = save(tmp_path / "a.csv", text)
    assert "header=[...], or header=False" in warning_of(path)
    assert len(read(path, header=False)) == len(read(path, header=1)) + 1 == text.count("\n")


@pytest.mark.parametrize(
    ("names", "sign"),
    [([SPARK_PART.format(0)], "Spark writes no header"), (["a.csv", "b.csv", "c.csv"], "no two")],
)
def test_parts_that_hold_only_words(tmp_path, names, sign):
    for name, word in zip(names, ["red", "green", "blue"], strict=False):
        save(tmp_path / name, f"{word},{word}s\nblack,white\n")
    assert sign in warning_of(tmp_path)


@pytest.mark.parametrize("rows", [2, 30])
@pytest.mark.parametrize(
    ("upper", "line"), [(",kg,m/s\n", 3), ("Name,Masse,\n", 3), ("text,float,int\n,kg,m/s\n", 4)]
)
def test_units_or_a_second_header(tmp_path, upper, line, rows):
    path = save(tmp_path / "a.csv", f"name,mass,speed\n{upper}" + "Ada,1.5,3\n" * rows)
    assert f"Pass first_row={line} " in warning_of(path)
    assert read(path, first_row=line) == [{"name": "Ada", "mass": 1.5, "speed": 3}] * rows
    assert len(read(path, types={"mass": str, "speed": str})) == rows + line - 2


@pytest.mark.parametrize(
    "last", ["Total,,11,4.5", ",TOTAL:,11,", ",,11,4.5", "Summe,,11,4.5", "Total,,,1.5"]
)
@pytest.mark.parametrize("marks", [",.", ";,"])
def test_a_row_of_totals(tmp_path, last, marks):
    text = f"id,name,n,pay\n7,Ada,2,1.5\n8,Bo,4,2.0\n9,Cy,5,1.0\n{last}\n"
    path = save(tmp_path / "a.csv", text.translate(str.maketrans(",.", marks)))
    assert "Pass footer=1 " in warning_of(path)
    assert [row["id"] for row in read(path, footer=1)] == [7, 8, 9]
    assert len(read(path, footer=0)) == 4


def test_files_that_were_joined(tmp_path):
    path = save(tmp_path / "a.csv", ("n,a\n" + "1,x\n" * 20) * 2)
    assert "its header recurs as a row" in warning_of(path)


def test_group_names_above_the_header(tmp_path):
    path = save(tmp_path / "a.csv", "Who,,Pay,\nname,age,net,tax\nAda,36,9,2\nBo,5,1,0\n")
    with pytest.warns(fl.FeedlineWarning, match="header=2"):
        fl.read(path)
    assert read(path, header=2)[0] == {"name": "Ada", "age": 36, "net": 9, "tax": 2}


@pytest.mark.parametrize("odd", ["\u22123.5", "(3.5)", "#DIV/0!"])
def test_one_word_in_a_short_column_of_numbers(tmp_path, odd):
    assert "mostly numbers" in warning_of(save(tmp_path / "a.csv", f"x\n1\n2\n{odd}\n4\n9\n"))


@pytest.mark.parametrize("header", [",x", "Unnamed: 0,x"])
def test_the_index_of_pandas(tmp_path, header):
    path = save(tmp_path / "a.csv", f"{header}\n7,a\n3,b\n")
    assert 'pandas_index="drop"' in warning_of(path)
    assert read(path, pandas_index="drop") == read(path, columns=["x"]) == [{"x": "a"}, {"x": "b"}]
    assert len(read(path, pandas_index="keep")[0]) == 2


@pytest.mark.parametrize("text", ["n,a\n1,x\n,\n2,y\n", "n;a\r\n;\r\n1;x\r\n2;y", "n\n1\n\n2\n"])
def test_an_empty_row_above_a_filled_one(tmp_path, text):
    path = save(tmp_path / "a.csv", text)
    assert 'Pass nulls=[""] ' in warning_of(path)
    assert [row["n"] for row in read(path, nulls=[])] == [1, 2]
    assert [row["n"] for row in read(path, nulls=[""])].count(None) == 1


def test_an_empty_row_beyond_every_sample(tmp_path):
    pipeline = fl.read(save(tmp_path / "a.csv", "a,n\n" + f"{'x' * 999},1\n" * 2200 + ",\ny,2\n"))
    with pytest.warns(fl.FeedlineWarning, match="cells are all empty"):
        assert pipeline.count() == 2201


ORDINARY = {
    "spreadsheet.csv": "n,a\r\n1,x\r\n2,y\r\n,\r\n,\r\n",
    "spaced.csv": "n,a\n1,x\n\n2,y\n",
    "paragraphs.csv": 'a\n"x\n\ny"\nz\n\n',
    "spam.csv": "text,spam\n" + "See you at five,ham\nWin a prize now,spam\n" * 5,
    "labels.csv": "label,text\nham,See you.\nspam,Win now!\n",
    "words.csv": "word\n" + "".join(f"{word}\n" for word in [*"abcdefghijklmnop", "word"]),
    "years.csv": "land,2023,2024\nUK,1,2\nFR,2,3\n",
    "doses.csv": "gene,10,50,100\nabc,1,2,3\nxyz,2,3,9\n",
    "days.csv": "land,2024-01-02,2024-01-03\nUK,1,2\nFR,2,3\n",
    "counts.csv": "word,0\nthe,10\nof,5\n",
    "survey.csv": "Timestamp,Tell us about it.\n2024/01/02 10:00,It was fine.\n",
    "genes.csv": ",a,b\nabc,1,2\nxyz,3,4\n",
    "numbered.csv": "column_1,column_2\n0,a\n1,b\n",
    "ids.csv": "id,a\n0,x\n1,y\n2,z\n3,\n",
    "firms.csv": "firm,land,sales\nBP,UK,5\nShell,UK,7\nTotal,FR,6\n",
    "gaps.csv": "a,b\nNA,\n1,2\n3,5\n",
    "paths.csv": 'n,a\n1,"C:\\a,b\\"\n2,"say \\""hi\\"""\n3,"x" \n4,5" nail\n',
    "excel.tsv": 'n\ta\n1\t"x, y"\n2\t"two\nlines"\n3\t"say ""hi"""\n' + "4\tz\n" * 9,
    "r.tsv": '"n"\t"a"\n1\t"x"\n2\t"y"\n',
    SPARK_PART.format(0): "n,a\n1,C:\\\\x\n2,y\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_draws_no_warning(tmp_path, name, recwarn):
    assert read(save(tmp_path / name, ORDINARY[name]))
    assert not recwarn.list
