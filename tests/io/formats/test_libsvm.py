import numpy as np
import pytest
from contract import TINY, check_contract, cut_by
from data import in_order
from format_files import save
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl


def row(label, features, **more):
    indices = sorted(features)
    return {"label": label, "indices": indices, "values": [features[i] for i in indices], **more}


def lines(count, first=0):
    return "".join(f"{n} 1:0.5 {n + 2}:{n}\n" for n in range(first, first + count))


def test_rows_stay_sparse_and_indices_stay_as_written(tmp_path):
    text = "# made by hand\n+1 0:1.5 7:-2e3 # a: b\r\n\n-1\n 0.5\t9:0  3:nan"
    first, second, third = fl.read(save(tmp_path / "a.svm", text)).rows()
    assert first == row(1.0, {0: 1.5, 7: -2000.0})
    assert second == row(-1.0, {})
    assert third["indices"] == [3, 9]
    np.testing.assert_equal(third["values"], [np.nan, 0.0])


def test_weights_and_query_ids_become_columns(tmp_path):
    path = save(tmp_path / "a.libsvm", "2:0.5 qid:7 1:1\n0 qid:8589934592\n1:2 4:1\n")
    assert list(fl.read(path).rows()) == [
        row(2.0, {1: 1.0}, weight=0.5, qid=7),
        row(0.0, {}, weight=None, qid=2**33),
        row(1.0, {4: 1.0}, weight=2.0, qid=None),
    ]


def test_a_query_id_that_first_appears_late_must_be_declared(tmp_path):
    path = save(tmp_path / "a.svm", lines(6000) + "1 qid:3 1:1\n")
    with pytest.raises(fl.DataError, match=r"line 6001: 'qid:3' .* types=\{'qid': 'int64'\}"):
        fl.read(path).count()
    assert list(fl.read(path, types={"qid": "int64"}).rows())[-1]["qid"] == 3


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"yes 1:1", "'yes' is not a label"),
        (b"1,2 1:1", "'1,2' is not a label"),
        (b"1 3", "'3' is not index:value"),
        (b"1 3:", "'3:' is not index:value"),
        (b"1 a:1", "'a:1' is not index:value"),
        (b"1 1:2:3", "'1:2:3' is not index:value"),
        (b"1 1:\xff", "is not index:value"),
        (b"1 4294967296:1", "is not index:value"),
        (b"1 -3:1", "'-3:1' has a negative index"),
        (b"1 3:1 2:1 3:2", "'3:2' repeats an index"),
    ],
)
def test_a_malformed_line_is_named_or_skipped(tmp_path, line, reason):
    path = save(tmp_path / "a.svm", b"0 1:1\n" + line + b"\n2 2:2\n")
    with pytest.raises(fl.DataError, match=f"a.svm, line 2: .*{reason}"):
        list(fl.read(path, encoding="utf-8").rows())
    skipping = fl.read(path, encoding="utf-8", on_error="skip")
    assert list(skipping.rows()) == [row(0.0, {1: 1.0}), row(2.0, {2: 2.0})]


@pytest.mark.slow
def test_files_of_several_fragments_keep_the_promises(tmp_path):
    save(tmp_path / "a.svm", lines(17))
    expected = [row(float(n), {1: 0.5, n + 2: float(n)}) for n in range(17)]
    check_contract(
        in_order(fl.read(tmp_path), text_fragment_bytes=60).shuffle(5), expected, resumes=4
    )


@pytest.mark.slow
def test_query_files_number_the_queries_across_files(tmp_path):
    paths = [
        save(tmp_path / "a.svm", "# top\n\n" + lines(9)),
        save(tmp_path / "b.svm", lines(4, 9)),
    ]
    save(tmp_path / "a.svm.query", "2\r\n4\r\n3\r\n")
    save(tmp_path / "b.svm.group", "1\n3")
    queries = np.repeat(range(5), [2, 4, 3, 1, 3]).tolist()
    expected = [{"label": float(n), "qid": qid} for n, qid in enumerate(queries)]
    check_contract(fl.read(paths, columns=["label", "qid"]).shuffle(5), expected, resumes=6)


def test_a_skipped_line_does_not_shift_the_queries(tmp_path):
    path = save(tmp_path / "a.svm", "0 1:1\nbad\n2 1:1\n")
    save(tmp_path / "a.svm.query", "2\n1\n")
    assert [each["qid"] for each in fl.read(path, on_error="skip").rows()] == [0, 1]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ("2\n2\n", "add up to 4 rows, but .*a.svm has 3"),
        ("2\n", "add up to 2 rows, but .*a.svm has more"),
        ("2\n1.5\n", "a.svm.query, line 2: a query's size must be a whole number"),
    ],
)
def test_a_query_file_that_does_not_fit_is_refused(tmp_path, sizes, message):
    save(tmp_path / "a.svm.query", sizes)
    with pytest.raises(fl.DataError, match=message):
        fl.read(save(tmp_path / "a.svm", lines(3))).count()


def test_a_missing_query_file_among_others_is_refused(tmp_path):
    save(tmp_path / "a.svm.query", "1\n")
    with pytest.raises(fl.DataError, match=r"b\.svm\.query does not exist"):
        fl.read([save(tmp_path / name, lines(1)) for name in ("a.svm", "b.svm")])


@pytest.mark.slow
def test_ranking_data_equals_what_scikit_learn_reads(samples):
    from sklearn.datasets import load_svmlight_file

    path = samples / "ltr-lambdarank/rank.test"
    matrix, labels = load_svmlight_file(path, zero_based=True, dtype=np.float32)
    rows = list(fl.read(path, format="libsvm").rows())
    assert [each["label"] for each in rows] == labels.tolist()
    assert [i for each in rows for i in each["indices"]] == matrix.indices.tolist()
    assert [v for each in rows for v in each["values"]] == matrix.data.tolist()
    sizes = np.loadtxt(f"{path}.query", int)
    assert np.bincount([each["qid"] for each in rows]).tolist() == sizes.tolist()


finite = st.floats(width=32, allow_nan=False)


@settings(max_examples=40)
@given(
    rows=st.lists(
        st.tuples(finite, st.dictionaries(st.integers(0, 2**31 - 1), finite, max_size=4)),
        max_size=8,
    ),
    space=st.sampled_from([" ", "\t", "  "]),
    end=st.sampled_from(["\n", "\r\n", " \n\n", " # 1:2 é\n"]),
)
def test_what_is_written_is_read(scratch, rows, space, end):
    text = end.join(
        space.join([repr(label), *(f"{index}:{value!r}" for index, value in features.items())])
        for label, features in rows
    )
    with cut_by(TINY):
        found = fl.read(save(scratch / "a.svm", text)).rows(workers=0)
        assert list(found) == [row(*each) for each in rows]
