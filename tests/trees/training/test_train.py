import numpy as np
import pyarrow as pa
import pytest
import xgboost

import feedline as fl


class Interrupt(xgboost.callback.TrainingCallback):
    def __init__(self, after):
        self.after = after

    def after_iteration(self, model, epoch, evals_log):
        if model.num_boosted_rounds() == self.after:
            raise KeyboardInterrupt


def labelled(table, convert):
    return table.set_column(3, "price", pa.array(convert(table["price"].to_numpy())))


def trees(model):
    return model.booster.get_dump()


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize(
    ("params", "convert"),
    [
        ({}, lambda price: price),
        ({"objective": "binary:logistic", "max_bin": 32}, lambda price: price > 2),
        ({"objective": "multi:softprob", "num_class": 3}, lambda price: np.digitize(price, [0, 4])),
    ],
    ids=["regression", "two classes", "three classes"],
)
def test_predictions_and_history_equal_plain_xgboosts(
    houses, stored, plain, predictions, params, convert, evaluated
):
    train, valid = (labelled(houses(1500, seed), convert) for seed in (0, 1))
    data, later = stored(train[:400], train[400:]), stored(valid)
    evals = {"train": data, "valid": later} if evaluated else None
    model = fl.trees.train(params, data, label="price", evals=evals, rounds=6, batch_rows=500)

    theirs, history = plain(train, "price", max_bin=params.get("max_bin")), {}
    other = plain(valid, "price", max_bin=params.get("max_bin"), ref=theirs)
    evals = [(theirs, "train"), (other, "valid")] if evaluated else []
    booster = xgboost.train(
        params, theirs, 6, evals=evals, evals_result=history, verbose_eval=False
    )
    assert model.history == history
    np.testing.assert_equal(predictions(later, model), booster.predict(other))


def test_labels_that_are_strings_become_classes(houses, predictions):
    names = np.array(["low", "fair", "high"])
    data = fl.source(labelled(houses(300), lambda price: names[np.digitize(price, [0, 4])]))
    likely = fl.trees.train({}, data, label="price", evals={"some": data.take(2)}, rounds=9)
    picked = fl.trees.train({"objective": "multi:softmax"}, data, label="price", rounds=9)
    assert likely.classes == ["fair", "high", "low"]
    best = np.array(likely.classes)[predictions(data, likely).argmax(axis=1)]
    assert best.tolist() == predictions(data, picked).tolist()
    assert np.mean(best == [row["price"] for row in data.rows()]) > 0.9

    with pytest.raises(fl.ArgumentError, match=r"has 3 classes .* 'reg:squarederror'"):
        fl.trees.train({"objective": "reg:squarederror"}, data, label="price")
    odd = data.map(lambda row: row | {"price": "free"})
    with pytest.raises(fl.DataError, match=r"evals\['odd'\]: .* classes that training did not"):
        fl.trees.train({}, data, label="price", evals={"odd": odd})


def test_a_label_of_lists_trains_several_outputs(houses, predictions):
    data = fl.source(labelled(houses(200), lambda price: [[each, -each] for each in price]))
    model = fl.trees.train({}, data, label="price", rounds=3, batch_rows=70)
    first, second = predictions(data, model).T
    np.testing.assert_allclose(first, -second, atol=1e-5)
    assert first.std() > 1


def test_early_stopping_keeps_the_rounds_up_to_the_best(houses, plain):
    train, valid = houses(200), houses(200, 1)
    evals = {"held out: 2024-01": fl.source(valid)}
    model = fl.trees.train({}, fl.source(train), label="price", evals=evals, early_stopping=4)
    theirs = plain(train, "price")
    evals = [(plain(valid, "price", ref=theirs), "valid")]
    booster = xgboost.train({}, theirs, 100, evals=evals, early_stopping_rounds=4, verbose_eval=0)
    scores = model.history["held out: 2024-01"]["rmse"]
    assert model.rounds == booster.best_iteration + 1 == len(scores) - 4
    assert scores[model.rounds - 1] == booster.best_score


@pytest.mark.parametrize(("metric", "best"), [("auc", max), ("mape", min), ("logloss", min)])
def test_early_stopping_knows_which_way_is_better(houses, metric, best):
    train, valid = (fl.source(labelled(houses(300, seed), lambda p: p > 2)) for seed in (0, 1))
    if metric == "mape":
        train, valid = (fl.source(labelled(houses(300, s), lambda p: p + 50)) for s in (0, 1))
    params = {"eval_metric": ["mae", metric], "objective": "reg:logistic"}
    params |= {"objective": "reg:squarederror"} if metric == "mape" else {}
    model = fl.trees.train(params, train, label="price", evals={"v": valid}, early_stopping=3)
    scores = model.history["v"][metric]
    assert scores[model.rounds - 1] == best(scores) != scores[0]


def test_a_custom_objective_metric_and_callback_are_used(houses):
    data = fl.source(houses(200))
    schedule = xgboost.callback.LearningRateScheduler(lambda epoch: 0.0)
    model = fl.trees.train(
        {"base_score": 0.0},
        data,
        label="price",
        evals={"train": data},
        objective=lambda guess, built: (guess - 7, np.ones_like(guess)),
        metric=lambda guess, built: ("mean", guess.mean()),
        callbacks=[schedule],
        early_stopping=2,
        maximize=True,
    )
    assert model.history["train"]["mean"] == pytest.approx([0.3 * 7] * 3, rel=0.01)


def test_continuing_equals_training_in_one_go(houses):
    data = fl.source(houses(300))
    whole = fl.trees.train({}, data, label="price", rounds=7, evals={"train": data})
    start = fl.trees.train({}, data, label="price", rounds=3)
    model = fl.trees.train(
        {}, data, label="price", rounds=4, evals={"train": data}, start_from=start
    )
    assert (trees(model), start.rounds) == (trees(whole), 3)
    assert model.history["train"]["rmse"] == whole.history["train"]["rmse"][3:]


def test_continuing_on_new_categories_keeps_the_old_codes():
    def rows(**prices):
        return fl.source([{"c": c, "y": y} for c, y in prices.items()] * 50)

    start = fl.trees.train({}, rows(m=10, z=20), label="y", rounds=20)
    model = fl.trees.train({}, rows(a=50, m=10, z=20), label="y", rounds=30, start_from=start)
    assert model.categories == {"c": ["m", "z", "a"]}
    assert model({"c": list("amz")})["prediction"] == pytest.approx([50, 10, 20], abs=0.1)
    with pytest.raises(fl.ArgumentError, match="other features or categories"):
        fl.trees.train({}, fl.trees.matrix(rows(a=1, m=2), label="y"), start_from=start)


@pytest.mark.parametrize("killed_after", [1, 7, 11])
def test_a_run_goes_on_from_its_checkpoint_as_if_unbroken(houses, tmp_path, killed_after):
    def run(**options):
        evals = {"valid": fl.source(houses(200, 1))}
        options |= {"label": "price", "early_stopping": 6, "checkpoint_every": 2}
        return fl.trees.train({}, fl.source(houses(200)), evals=evals, **options)

    whole, path = run(), tmp_path / "run.ubj"
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=path, callbacks=[Interrupt(killed_after)])
    assert killed_after == 1 or fl.trees.Model.load(path).rounds == killed_after - 1
    for _ in ("resumed", "finished already"):
        model = run(checkpoint=path)
        assert (trees(model), model.history) == (trees(whole), whole.history)


def test_a_finished_run_reads_nothing_and_can_be_given_more_rounds(houses, tmp_path):
    calls = []
    data = fl.source(houses(50)).map(lambda row: calls.append(1) or row)
    for rounds, reads in [(3, 50), (3, 50), (2, 50), (5, 100)]:
        model = fl.trees.train({}, data, label="price", rounds=rounds, checkpoint=tmp_path / "run")
        assert (model.rounds, len(calls)) == (rounds, reads)


def test_a_run_keeps_the_order_of_its_checkpoint(houses, tmp_path):
    def run(pipeline, rounds, path=None):
        return trees(fl.trees.train({}, pipeline, label="price", rounds=rounds, checkpoint=path))

    some = fl.concat([fl.source(houses(100)), fl.source(houses(100, 1))]).shuffle(20).take(60)
    run(some.with_order(1), 2, tmp_path / "first")
    assert run(some, 4, tmp_path / "first") == run(some.with_order(1), 4) != run(some, 4)
    run(some, 2, tmp_path / "second")
    with pytest.raises(fl.StateError, match="the order of the training data was 2"):
        run(some.with_order(1), 4, tmp_path / "second")
    assert run(some, 4, tmp_path / "second") == run(some, 4)


def test_another_runs_checkpoint_is_refused_and_kept(houses, stored, tmp_path):
    data, path = stored(houses(50)), tmp_path / "run.json"
    model = fl.trees.train({}, data, label="price", rounds=2, checkpoint=path)
    content = path.read_bytes()
    for params, pipeline, label, changed in [
        ({"eta": 0.1}, data, "price", "params"),
        ({}, data, "area", "label was 'price' and is 'area'"),
        ({}, stored(houses(60)), "price", "the digest of the training data"),
        ({}, data.split([0.5, 0.5])[0], "price", "the digest of the training data"),
    ]:
        with pytest.raises(fl.StateError, match=f"not this run's checkpoint: {changed}"):
            fl.trees.train(params, pipeline, label=label, checkpoint=path)
    assert path.read_bytes() == content
    model.save(path)
    with pytest.raises(fl.StateError, match="it is a saved model"):
        fl.trees.train({}, data, label="price", checkpoint=path)


def test_ready_made_matrices_skip_all_conversion(houses, plain):
    train, valid = (houses(200, seed).drop_columns("city") for seed in (0, 1))
    shares = []

    def make(share):
        shares.append(share)
        return plain(train if share.ref is None else valid, "price", ref=share.ref)

    model = fl.trees.train({}, make, evals={"valid": make}, rounds=4)
    assert [(share.rank, share.world_size) for share in shares] == [(0, 1), (0, 1)]
    for data in (fl.source(train), plain(train, "price")):
        other = fl.trees.train({}, data, label="price", evals={"valid": fl.source(valid)}, rounds=4)
        assert model.history == other.history
        np.testing.assert_equal(model(valid)["prediction"], other(valid)["prediction"])


def test_a_ready_made_matrix_that_cannot_work_is_refused(houses, plain):
    built = plain(houses(20), "price")
    with pytest.raises(fl.ArgumentError, match="must give a DMatrix, but it gave None"):
        fl.trees.train({}, lambda share: None)
    with pytest.raises(fl.DataError, match="the function raised ZeroDivisionError"):
        fl.trees.train({}, lambda share: 1 / 0)
    with pytest.raises(fl.ArgumentError, match=r"evals\['v'\]: the matrix has bins of its own"):
        fl.trees.train({}, built, evals={"v": plain(houses(20), "price")})
    with pytest.raises(fl.ArgumentError, match="Use its booster"):
        fl.trees.train({}, built, rounds=1)(houses(2))


def test_the_progress_bar_shows_rounds_and_scores_when_asked(houses, capsys):
    data = fl.source(houses(50))
    fl.trees.train({}, data, label="price", rounds=3, evals={"all": data})
    assert capsys.readouterr() == ("", "")
    model = fl.trees.train({}, data, label="price", rounds=3, evals={"all": data}, progress=True)
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert f"all rmse {model.history['all']['rmse'][-1]:.5g}" in shown


def test_xgboosts_own_errors_come_without_their_native_stack(houses):
    with pytest.raises(fl.FeedlineError, match=r"train: XGBoost says: .*\(0,\s?1\)") as caught:
        fl.trees.train({"objective": "binary:logistic"}, fl.source(houses(50)), label="price")
    assert "Stack trace" not in str(caught.value)
    assert isinstance(caught.value.__cause__, xgboost.core.XGBoostError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": None}, "label must be a column name"),
        ({"params": None}, "params must be a dict"),
        ({"params": {"tree_method": "exact"}}, "needs raw values"),
        ({"pipeline": "houses.parquet"}, "must be a pipeline"),
        ({"evals": [1]}, "evals must be a dict by name"),
        ({"evals": {"v": fl.source([{"area": 1}])}}, r"evals\['v'\]: there is no column 'price'"),
        ({"early_stopping": 3}, "needs an evaluation set"),
        ({"rounds": 0}, "rounds must be an integer of at least 1"),
        ({"workers": 2}, "there is no executor"),
        ({"executor": "spark"}, "executor must be"),
        ({"start_from": "model.json"}, "Model.load"),
        ({"checkpoint": "s3://bucket/run.json"}, "must be on a local or a mounted file system"),
    ],
)
def test_arguments_are_checked_before_any_row_is_read(houses, options, message):
    usual = {"params": {}, "pipeline": fl.source(houses(3)), "label": "price"}
    with pytest.raises(fl.ArgumentError, match=message):
        fl.trees.train(**usual | options)
