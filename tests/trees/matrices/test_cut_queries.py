"""Any warning that a test does not expect fails it."""

import pytest

import feedline as fl

ROWS = [{"q": n // 6, "user": n // 12, "day": n % 6, "y": n % 3} for n in range(120)]
RANKING = {"label": "y", "group": "q"}


def train(training, valid):
    return fl.trees.train({}, training, evals={"valid": valid}, rounds=1, **RANKING)


def test_a_split_of_libsvm_queries_warns_and_its_remedy_keeps_them_whole(samples):
    data = fl.read(samples / "ltr-lambdarank/rank.test", format="libsvm")

    def shared(parts):
        one, other = ({row["qid"] for row in part.select("qid").rows()} for part in parts)
        return one & other

    for pipeline in (data, data.map(dict)):
        with pytest.warns(fl.FeedlineWarning, match='cuts in two.* Pass by="qid"') as caught:
            assert shared(pipeline.split([0.8, 0.2]))
        assert [each.filename for each in caught] == [__file__]
    assert not shared(data.split([0.8, 0.2], by="qid"))


def test_a_qid_that_is_no_query_draws_no_warning(tmp_path):
    (tmp_path / "a.libsvm").write_text("1 qid:1 0:1\n0 qid:1 0:2\n")
    questions = fl.source([{"qid": 1, "question": "Why?"}, {"qid": 2, "question": "How?"}])
    for data in (questions, fl.read(tmp_path / "a.libsvm").select("label", "indices", "values")):
        assert sum(part.count() for part in data.split([0.5, 0.5])) == 2


def test_ranking_warns_of_a_split_by_row_once_and_keeps_its_rows():
    training, valid = fl.source(ROWS).split([0.7, 0.3])
    message = r"group is 'q', but split .* split\(\.\.\., by='q'\)"
    with pytest.warns(fl.FeedlineWarning, match=message) as caught:
        train(training, valid)
    assert len(caught) == 1
    with pytest.warns(fl.FeedlineWarning, match=message):
        built = fl.trees.matrix(training.map_batches(lambda batch: batch).shuffle(), **RANKING)
    assert built.num_row() == training.count()


def test_a_split_by_another_column_warns_if_it_does_cut_queries():
    with pytest.warns(fl.FeedlineWarning, match=r"evals\['valid'\]: .* at least 20 of .* by='q'"):
        train(*fl.source(ROWS).split([0.5, 0.5], by="day"))


@pytest.mark.slow
def test_whole_queries_draw_no_warning():
    data, other = fl.source(ROWS), fl.source(ROWS[:30])
    by_query = data.split([0.5, 0.5], by="q")
    one_row_each = fl.source([{"q": q} for q in range(20)]).split([0.5, 0.5])
    for parts in [
        by_query,
        data.split([0.5, 0.5], by="user"),
        [part.flat_map(lambda row: ROWS[6 * row["q"] :][:6]) for part in one_row_each],
        (by_query[0], by_query[0].take(9)),
        (by_query[0], other),
        (data.split([1, 0])[0], other),
    ]:
        assert train(*parts).rounds == 1
    assert fl.trees.matrix(data.split([0.5, 0.5])[0], label="y").num_row()
