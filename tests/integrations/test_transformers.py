import inspect
import json
import random
import runpy
import shutil
import threading
from functools import partial

import accelerate
import numpy as np
import pytest
import torch
import transformers
from integrations.jobs import tiny
from integrations.jobs import with_transformers_trainer as job
from integrations.jobs.diverging import assert_refused
from integrations.jobs.killing import assert_resumed
from integrations.jobs.with_transformers_trainer import Recording, documents

import feedline as fl
from feedline.integrations.accelerate import prepare

pytestmark = pytest.mark.usefixtures("light_training")

SHUFFLED = documents(19).shuffle()
UNCOUNTED = SHUFFLED.filter(lambda row: True)


def firsts(loader):
    return [batch["input_ids"][:, 0].tolist() for batch in loader]


def trained(folder, data, resume=None, **settings):
    trainer = Recording(folder, data, **settings)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def test_a_pipeline_is_read_with_the_batch_size_and_the_seed_of_the_arguments(tmp_path):
    trainer = trained(tmp_path, SHUFFLED, num_train_epochs=2, data_seed=7)
    loader = fl.Loader(SHUFFLED, 4, seed=7)
    assert trainer.seen == firsts(loader) + firsts(loader)
    assert trainer.train_loader.stats().rows == 2 * 19


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (lambda: SHUFFLED, {"num_train_epochs": 2}),
        (lambda: UNCOUNTED, {"num_train_epochs": 2}),
        (lambda: UNCOUNTED, {"max_steps": 7}),
        (
            lambda: SHUFFLED.repeat(),
            {"max_steps": 6, "restore_callback_states_from_checkpoint": True},
        ),
        (lambda: fl.Loader(SHUFFLED, 4, last="pad"), {"max_steps": 7}),
    ],
    ids=["counted", "counted by a pass", "no length", "endless", "a loader"],
)
def test_every_checkpoint_goes_on_as_the_unbroken_run_under_accumulation(tmp_path, data, settings):
    settings = settings | {"gradient_accumulation_steps": 2}
    whole = trained(tmp_path, data(), save_strategy="steps", save_steps=1, **settings)
    for step in range(1, whole.state.global_step):
        resumed = trained(tmp_path, data(), tmp_path / f"checkpoint-{step}", **settings)
        assert 0 < len(resumed.seen) < len(whole.seen)
        assert resumed.seen == whole.seen[-len(resumed.seen) :]
        assert resumed.weights() == whole.weights()


@pytest.mark.slow
def test_a_resume_keeps_the_epochs_of_a_table_that_was_written_to_since(tmp_path):
    import deltalake
    import pyarrow as pa

    def table(rows):
        written = pa.Table.from_pylist(list(documents(rows).rows()))
        deltalake.write_deltalake(tmp_path / "table", written, mode="overwrite")
        return fl.read(tmp_path / "table", format="delta").shuffle()

    whole = trained(tmp_path, table(12), num_train_epochs=2, save_strategy="steps", save_steps=2)
    for rows in (4, 30):
        resumed = trained(tmp_path, table(rows), tmp_path / "checkpoint-2", num_train_epochs=2)
        assert (resumed.seen, resumed.weights()) == (whole.seen[2:], whole.weights())


def test_a_resume_near_the_end_does_not_replay_the_rows_before(tmp_path):
    touched = []
    data = documents(40).map(lambda row: touched.append(row["input_ids"][0]) or row)
    trained(tmp_path, data, num_train_epochs=1, save_strategy="steps", save_steps=9)
    touched.clear()
    trained(tmp_path, data, tmp_path / "checkpoint-9", num_train_epochs=1)
    assert sorted(touched) == [36, 37, 38, 39]


@pytest.mark.slow
def test_a_checkpoint_without_a_position_is_refused_unless_data_skip_is_off(tmp_path):
    whole = trained(tmp_path, SHUFFLED, max_steps=2, save_strategy="steps", save_steps=1)
    folder = shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "foreign")
    state = json.loads((folder / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["FeedlinePosition"]
    (folder / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(fl.StateError, match="holds no position"):
        trained(tmp_path, SHUFFLED, folder, max_steps=2)
    assert (
        trained(tmp_path, SHUFFLED, folder, max_steps=2, ignore_data_skip=True).seen
        == whole.seen[:1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("before", [None, [{"input_ids": [1], "labels": [1]}]])
def test_data_that_is_set_after_construction_resumes(tmp_path, before):
    whole = trained(tmp_path, SHUFFLED, max_steps=4, save_strategy="steps", save_steps=2)
    late = Recording(tmp_path, before, max_steps=4)
    late.train_dataset = SHUFFLED
    late.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert late.seen == whole.seen[2:]


@pytest.mark.slow
def test_a_pipeline_can_be_replaced_by_a_data_set_that_resumes_in_its_own_way(tmp_path):
    trainer = trained(tmp_path, SHUFFLED, max_steps=4, save_strategy="steps", save_steps=2)
    trainer.train_dataset, trainer.seen = [{"input_ids": [7, 8], "labels": [7, 8]}] * 16, []
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert (trainer.seen, trainer.train_loader) == ([[7] * 4] * 2, None)


@pytest.mark.slow
def test_without_strict_a_run_goes_on_after_a_new_filter(tmp_path):
    trained(tmp_path, documents(40), max_steps=2, save_strategy="steps", save_steps=2)
    trainer = Recording(
        tmp_path, documents(40).filter(lambda row: row["labels"][0] % 2), max_steps=3
    )
    with pytest.raises(fl.StateError, match="has changed"):
        trainer.train(resume_from_checkpoint=True)
    trainer.strict = False
    with pytest.warns(fl.FeedlineWarning):
        trainer.train(resume_from_checkpoint=True)
    assert trainer.seen == [[9, 11, 13, 15]]


def test_without_strict_accelerate_goes_on_after_a_new_filter(tmp_path):
    before, after = accelerate.Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    next(iter(prepare(before, fl.Loader(documents(20), 4))))
    before.save_state(tmp_path)
    odd = documents(20).filter(lambda row: row["labels"][0] % 2)
    loader = prepare(after, fl.Loader(odd, 4), strict=False)
    with pytest.warns(fl.FeedlineWarning):
        after.load_state(tmp_path)
    assert firsts(loader)[0] == [5, 7, 9, 11]


def drawing(draw, rows):
    ids = torch.tensor([[int(draw() * 48), 1] for _ in rows])
    return {"input_ids": ids, "labels": ids}


def test_a_collator_gets_the_items_of_a_raw_dataset(tmp_path):
    def collator(rows):
        assert all(torch.is_tensor(row["input_ids"]) for row in rows)
        return drawing(lambda: 0.5, rows)

    items = [{"input_ids": torch.tensor([n, n])} for n in range(4)]
    dataset = fl.source(torch.utils.data.Subset(items, range(4)), raw=True)
    trainer = trained(tmp_path, dataset, more={"data_collator": collator}, max_steps=1)
    assert trainer.seen == [[24] * 4]


def test_a_collator_that_is_set_after_construction_is_used(tmp_path):
    trainer = Recording(tmp_path, SHUFFLED, max_steps=1)
    trainer.data_collator = partial(drawing, lambda: 0.5)
    trainer.train()
    assert trainer.seen == [[24] * 4]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(
    "draw",
    [random.random, np.random.rand, lambda: torch.rand(())],
    ids=["python", "numpy", "torch"],
)
def test_a_random_collator_follows_the_seed_and_the_place_in_the_stream(tmp_path, draw, workers):
    more = {"data_collator": partial(drawing, draw)}
    run = partial(trained, tmp_path, documents(8), more=more, dataloader_num_workers=workers)
    seen = run(max_steps=6, save_strategy="steps", save_steps=3).seen
    assert len({tuple(batch) for batch in seen}) == 6  # Over three epochs.
    assert run(max_steps=6).seen == seen
    assert run(tmp_path / "checkpoint-3", max_steps=6).seen == seen[3:]
    assert run(max_steps=1, data_seed=1).seen != seen[:1]


@pytest.mark.slow
def test_a_random_collator_leaves_the_generators_of_the_model_alone(tmp_path):
    def after(draw):
        trained(tmp_path, SHUFFLED, more={"data_collator": partial(drawing, draw)}, max_steps=2)
        return draw_all()

    def draw_all():
        return random.random() * np.random.rand() * torch.rand(()).item()  # noqa: NPY002

    assert after(draw_all) == after(lambda: 0.5)


@pytest.mark.slow
def test_a_masking_collator_with_a_seed_of_its_own_resumes(tmp_path):
    make = partial(job.masking, tmp_path, max_steps=4)
    whole = tiny.recorded(make(5, save_strategy="steps", save_steps=2))
    resumed = tiny.recorded(make(5), str(tmp_path / "checkpoint-2"))
    assert resumed == whole | {"batches": whole["batches"][2:]}
    assert tiny.recorded(make(6))["batches"] != whole["batches"]


def test_with_workers_a_collator_that_draws_nothing_moves_to_them(tmp_path):
    threads = set()

    def collator(rows):
        threads.add(threading.current_thread())
        return drawing(lambda: rows[0]["input_ids"][0] / 47.9, rows)

    more = {"data_collator": collator}
    trainer = trained(tmp_path, documents(8), more=more, max_steps=4, dataloader_num_workers=2)
    assert trainer.seen == [[0] * 4, [4] * 4] * 2
    assert threads - {threading.current_thread()}


def test_masked_rows_never_reach_the_model(tmp_path):
    def check(row):
        assert row["input_ids"][0] % 3
        return row

    trainer = trained(tmp_path, documents(8).map(check, on_error="mask"), num_train_epochs=1)
    assert trainer.seen == [[1, 2], [4, 5, 7]]


def classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=48, num_hidden_layers=1, **sizes, **dropout)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize("collator", [None, transformers.default_data_collator])
def test_training_and_evaluating_give_what_the_plain_trainer_gives(tmp_path, collator):
    rows = [{"input_ids": [n, 40], "label": n % 2, "title": "x"} for n in range(10)]
    settings = {"num_train_epochs": 1, "more": {"data_collator": collator}}
    ours = trained(tmp_path, fl.source(rows), model=classifier(), **settings)
    plain = tiny.in_order(Recording(tmp_path, rows, model=classifier(), **settings))
    plain.train()
    assert ours.weights() == pytest.approx(plain.weights())
    found, wanted = ours.predict(fl.source(rows)), plain.predict(rows)
    assert found.predictions == pytest.approx(wanted.predictions, abs=1e-6)
    assert found.label_ids.tolist() == wanted.label_ids.tolist()
    assert found.metrics["test_loss"] == pytest.approx(wanted.metrics["test_loss"])


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_seq2seq_trains_and_generates_as_the_plain_trainer_does(tmp_path, smoothing):
    data = job.translations(10)
    rows = [{name: row[name] for name in ("input_ids", "labels")} for row in data.rows()]
    make = partial(job.translating, tmp_path, label_smoothing_factor=smoothing, max_steps=12)
    more = {
        "data_collator": transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), job.translator())
    }
    ours, plain = make(data), tiny.in_order(make(rows, transformers.Seq2SeqTrainer, more))
    assert tiny.recorded(ours) == tiny.recorded(plain)
    found, wanted = ours.predict(data), plain.predict(rows)
    assert job.generated(found) == job.generated(wanted)
    assert len(found.predictions) == 10


@pytest.mark.slow
def test_each_evaluation_during_training_sees_the_same_rows(tmp_path):
    def metrics(output):
        return {"firsts": output.label_ids[:, 0].tolist()}

    sets = {"a": SHUFFLED.take(5), "b": fl.Loader(SHUFFLED.take(3), 2)}
    more = {"eval_dataset": sets, "compute_metrics": metrics}
    trainer = trained(
        tmp_path, SHUFFLED, more=more, max_steps=2, eval_strategy="steps", eval_steps=1
    )
    for key, count in (("eval_a_firsts", 5), ("eval_b_firsts", 3)):
        first, second = (entry[key] for entry in trainer.state.log_history if key in entry)
        assert first == second
        assert len(first) == count


def test_metrics_that_are_computed_batch_by_batch_learn_which_batch_is_the_last(tmp_path):
    calls = []

    def metrics(output, compute_result):
        calls.append((len(output.label_ids), compute_result))
        return {}

    trainer = Recording(tmp_path, more={"compute_metrics": metrics}, batch_eval_metrics=True)
    trainer.evaluate(UNCOUNTED.take(9))
    assert calls == [(4, False), (4, False), (1, True)]


@pytest.mark.parametrize(
    ("data", "more", "message"),
    [
        (SHUFFLED.repeat(), {}, "needs a number of steps"),
        (fl.Loader(SHUFFLED, 2, rank=0, world_size=2), {}, "1 data-parallel ranks"),
        (fl.Loader(SHUFFLED, 2), {"data_collator": list}, "data_collator has no effect"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(tmp_path, data, more, message):
    with pytest.raises(fl.ArgumentError, match=message):
        trained(tmp_path, data, more=more)


@pytest.mark.parametrize(
    "name", ["_save_checkpoint", "_get_num_items_in_batch", "_set_signature_columns_if_needed"]
)
def test_a_transformers_that_lacks_a_private_method_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.delattr(transformers.Trainer, name)
    message = f"Trainer.{name}, which transformers {transformers.__version__} does not have"
    with pytest.raises(fl.MissingExtraError, match=message):
        Recording(tmp_path, SHUFFLED)


def test_an_accelerate_that_lacks_its_private_mixin_is_refused(monkeypatch):
    monkeypatch.delattr(accelerate.data_loader, "DataLoaderStateMixin")
    with pytest.raises(
        fl.MissingExtraError, match=r"DataLoaderStateMixin\.begin, which accelerate"
    ):
        runpy.run_path(inspect.getfile(prepare))


def test_endless_data_cannot_be_evaluated_on(tmp_path):
    with pytest.raises(fl.ArgumentError, match="never ends"):
        Recording(tmp_path).evaluate(SHUFFLED.repeat())


@pytest.mark.slow
class TestOnTwoRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def results(on_ranks):
        return on_ranks("with_transformers_trainer", 2)

    def test_rows_are_sharded_once_and_train_the_model_as_on_one_rank(self, results, tmp_path):
        one, (first, second) = job.training(tmp_path), results["training"]
        assert [
            sorted({*a, *b}) for a, b in zip(first["seen"], second["seen"], strict=True)
        ] == one["seen"]
        assert first["weights"] == pytest.approx(one["weights"], abs=1e-5)

    @pytest.mark.parametrize("count", [9, 11])
    def test_each_row_counts_once_in_an_evaluation(self, results, tmp_path, count):
        one = job.evaluation(tmp_path)[str(count)]
        for found in (rank[str(count)] for rank in results["evaluation"]):
            assert found["eval_firsts"] == list(range(count))
            assert found["eval_predictions"] == count
            assert found["eval_loss"] == pytest.approx(one["eval_loss"])

    @pytest.mark.parametrize("case", ["masked", "seq2seq"])
    def test_a_job_that_is_killed_resumes_to_the_same_batches_and_weights(self, results, case):
        assert_resumed(results[case], 4)

    def test_the_ranks_mask_different_tokens(self, results):
        labels = (torch.tensor(rank["whole"]["batches"][0]["labels"]) for rank in results["masked"])
        assert not torch.equal(*(each == -100 for each in labels))

    def test_each_row_is_generated_once(self, results):
        wanted = [row["labels"] for row in job.translations(9).rows()]
        first, second = results["generation"]
        assert first["eval_labels"] == second["eval_labels"] == wanted
        assert first["eval_predictions"] == second["eval_predictions"]
        assert len(first["eval_predictions"]) == 9

    def test_ranks_that_diverge_all_stop_and_save_nothing(self, results):
        assert_refused(results["trainer_diverging"])

    def test_a_checkpoint_on_sigterm_skips_no_batch_that_was_only_fetched(self, results, tmp_path):
        checkpoint = results["terminated"][0]["checkpoint"]
        resumed = trained(tmp_path, job.documents(24), checkpoint, max_steps=3)
        assert resumed.seen == [[8, 9, 10, 11]]

    @pytest.mark.parametrize("case", ["in an epoch", "in unequal steps"])
    def test_accelerate_saves_nothing_for_ranks_that_diverge(self, results, case):
        assert_refused([rank[case] for rank in results["accelerate_digests"]])

    @pytest.mark.parametrize("case", ["agreeing", "alone"])
    def test_accelerate_saves_though_a_rank_reads_or_saves_alone(self, results, case):
        for found in (rank[case] for rank in results["accelerate_digests"]):
            assert found["error"] is None
            assert {"custom_checkpoint_1.pkl", "model.safetensors"} <= set(found["files"])

    def test_a_checkpoint_holds_the_lanes_of_all_ranks(self, results, tmp_path):
        first, second = results["lanes"]
        resumed = trained(tmp_path, job.in_lanes(4), first["checkpoint"], max_steps=4)
        wanted = [sorted(a + b) for a, b in zip(first["seen"], second["seen"], strict=True)]
        assert list(map(sorted, resumed.seen)) == wanted[2:]

    def test_accelerate_resumes_and_steps_the_optimiser_at_the_end_of_an_epoch(self, results):
        steps = list(zip(*results["accelerating"], strict=True))
        assert [n for step in steps for rows, _ in step for n in rows] == list(range(20))
        assert [synced for (_, synced), _ in steps] == [False, True, False, True, True]

    def test_accelerate_is_not_let_to_shard_a_loader_again(self, results):
        assert all("about to shard a Loader" in message for message in results["sharding_twice"])
