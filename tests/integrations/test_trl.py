import datasets
import pytest
import torch
import transformers
import trl
from integrations.jobs import tiny
from integrations.jobs import with_trl as job
from integrations.jobs.killing import assert_resumed
from integrations.jobs.with_trl import completions, dpo, pairs, sft, tokenised
from trl.trainer.dpo_trainer import DataCollatorForPreference

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("light_training")]

COMPLETIONS = tokenised(completions(8))
PAIRS = tokenised(pairs(8))


def figures(metrics):
    """Those of an evaluation that are no times and no running totals."""
    others = ("runtime", "second", "time", "num_tokens", "epoch")
    return {name: value for name, value in metrics.items() if not name.endswith(others)}


def assert_alike(ours, data, theirs, rows):
    found, wanted = tiny.recorded(ours), tiny.recorded(theirs)
    assert found["weights"] == pytest.approx(wanted["weights"], abs=1e-6)
    assert found["weights"] != pytest.approx(tiny.weights(tiny.language_model()), abs=1e-4)
    assert figures(ours.evaluate(data)) == pytest.approx(figures(theirs.evaluate(rows)), abs=1e-5)
    return found["batches"], wanted["batches"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 4},
        {"pad_to_multiple_of": 16, "loss_type": "dft"},
        {"padding_free": True, "max_length": None},
        {"gradient_accumulation_steps": 2, "completion_only_loss": True},
    ],
    ids=str,
)
def test_sft_trains_and_evaluates_as_trl_does(tmp_path, settings):
    rows = datasets.Dataset.from_list(completions(8))
    ours = sft(tmp_path, COMPLETIONS, max_steps=3, **settings)
    theirs = sft(tmp_path, rows, trl.SFTTrainer, max_steps=3, **settings)
    found, wanted = assert_alike(ours, COMPLETIONS, theirs, rows)
    if not settings.get("padding_free"):
        assert [batch["labels"] for batch in found] == [batch["labels"] for batch in wanted]


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({}, [5, 6, 7]),
        ({"completion_mask": [0, 0, 1]}, [-100, -100, 7]),
        ({"completion_mask": [0, 1, 1], "assistant_masks": [1, 1, 0]}, [-100, 6, -100]),
        ({"attention_mask": [1, 1, 0]}, [5, 6, -100]),
        ({"position_ids": [0, 0, 1]}, [-100, -100, 7]),
    ],
)
def test_rows_without_labels_get_them_from_their_masks(tmp_path, row, labels):
    row = {"input_ids": [5, 6, 7], "title": "x", **row}
    short = {name: values[:1] for name, values in row.items()}
    (batch,) = tiny.recorded(sft(tmp_path, fl.source([row, short]), max_steps=1))["batches"]
    assert batch["labels"][0] == labels
    assert batch["labels"][1][1:] == [-100, -100]


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (lambda: COMPLETIONS.pack(20, mode="whole"), {}),
        (lambda: COMPLETIONS.pack(20, mode="whole", shift=True), {"pad_to_multiple_of": 16}),
        (lambda: COMPLETIONS.pack(2000, mode="whole"), {}),
        (lambda: COMPLETIONS.pack(20, mode="whole"), {"padding_free": True}),
        (lambda: fl.Loader(COMPLETIONS.pack(20, mode="whole"), 5, last="pad", varlen=True), {}),
        (lambda: fl.Loader(COMPLETIONS, 9, last="pad", varlen=True), {}),
    ],
    ids=[
        "packed",
        "shifted",
        "beyond the default max_length",
        "padding-free",
        "a loader",
        "joined",
    ],
)
def test_packed_documents_train_the_model_as_they_do_in_rows_of_their_own(tmp_path, data, settings):
    alone = tiny.recorded(sft(tmp_path, COMPLETIONS, max_steps=1, per_device_train_batch_size=8))
    packed = tiny.recorded(sft(tmp_path, data(), max_steps=1, **settings))
    assert packed["weights"] == pytest.approx(alone["weights"], abs=1e-6)
    (batch,) = packed["batches"]
    starts = (torch.tensor(batch["position_ids"]).flatten() == 0).nonzero().flatten().tolist()
    assert len(batch["input_ids"]) < 8
    assert batch["cu_seq_lens_q"] == [*starts, torch.tensor(batch["input_ids"]).numel()]


def test_a_model_with_convolutions_gets_one_row_and_says_that_it_lacks_its_kernel(tmp_path):
    layers = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}
    config = transformers.Lfm2Config(num_key_value_heads=2, **layers, **tiny.SIZES)
    model, shapes = transformers.Lfm2ForCausalLM(config), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    with pytest.raises(ValueError, match="keep packed sequences apart"):
        sft(tmp_path, COMPLETIONS.pack(8), model=model, max_steps=1).train()
    assert [rows for rows, _ in shapes] == [1]


def test_trls_own_collator_is_found_to_lose_the_documents(tmp_path):
    collator = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)
    trainer = sft(tmp_path, COMPLETIONS.pack(16), more={"data_collator": collator}, max_steps=1)
    with pytest.warns(fl.FeedlineWarning, match="lost its position_ids"):
        trainer.train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing": True}, "packing=True has no effect"),
        ({"shuffle_dataset": True}, "Call shuffle"),
        ({"dataset_text_field": "body"}, "as column"),
        ({"eos_token": "<mask>"}, "as eos"),
        ({"completion_only_loss": False}, "rows that have labels"),
        ({"max_length": 8}, "no effect on packed rows"),
        ({"more": {"formatting_func": str}}, "Call map"),
    ],
)
def test_a_setting_that_a_pipeline_bypasses_draws_a_warning(tmp_path, settings, message):
    with pytest.warns(fl.FeedlineWarning, match=message):
        sft(tmp_path, COMPLETIONS.pack(16), max_steps=1, **settings).train()


@pytest.mark.parametrize(
    ("make", "data", "settings", "message"),
    [
        (sft, COMPLETIONS, {"assistant_only_loss": True}, 'loss_on="assistant"'),
        (sft, COMPLETIONS.select("input_ids"), {"completion_only_loss": True}, "no labels"),
        (sft, fl.source(completions(4)), {}, "Call tokenize"),
        (sft, fl.source([{"input_ids": [3, 4], "seq_lengths": [1, 1]}]), {}, "TRL has packed"),
        (dpo, fl.source(pairs(4)), {}, "as chosen_ids"),
        (dpo, PAIRS.select("chosen_ids", "rejected_ids"), {}, "as prompt_ids"),
        (dpo, PAIRS, {"precompute_ref_log_probs": True}, "only to a Dataset"),
    ],
)
def test_what_would_train_on_other_tokens_is_refused(tmp_path, make, data, settings, message):
    with pytest.raises(fl.FeedlineError, match=message):
        make(tmp_path, data, max_steps=1, **settings).train()


@pytest.mark.parametrize(("make", "rows"), [(sft, completions(8)), (dpo, pairs(8))])
def test_data_sets_and_pipelines_can_be_used_side_by_side(tmp_path, make, rows):
    table = datasets.Dataset.from_list(rows)
    sets = {"table": table, "pipeline": tokenised(rows)}
    trainer = make(tmp_path, table, more={"eval_dataset": sets}, max_steps=1)
    trainer.train()
    for metrics in (trainer.evaluate(), trainer.evaluate(sets)):
        assert metrics["eval_pipeline_loss"] == pytest.approx(metrics["eval_table_loss"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 6, "pad_to_multiple_of": 4},
        {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5},
    ],
    ids=str,
)
def test_dpo_trains_and_evaluates_as_trl_does(tmp_path, settings):
    rows = datasets.Dataset.from_list(pairs(8))
    theirs = dpo(tmp_path, rows, trl.DPOTrainer, max_steps=3, **settings)
    found, wanted = assert_alike(dpo(tmp_path, PAIRS, max_steps=3, **settings), PAIRS, theirs, rows)
    assert found == wanted


@pytest.mark.parametrize("collator", [None, DataCollatorForPreference(0)], ids=["ours", "TRL's"])
def test_dpo_takes_the_rows_that_trl_prepares_with_their_reference(tmp_path, collator):
    settings = {"max_steps": 2, "precompute_ref_log_probs": True}
    theirs = dpo(tmp_path, datasets.Dataset.from_list(pairs(8)), trl.DPOTrainer, **settings)
    data = fl.source(theirs.train_dataset.to_list())
    ours = dpo(tmp_path, data, more={"data_collator": collator}, **settings)
    assert tiny.recorded(ours) == tiny.recorded(theirs)


def test_a_pair_that_is_cut_before_its_answers_is_left_out(tmp_path):
    rows = datasets.Dataset.from_list(pairs(4))
    theirs = dpo(tmp_path, rows, trl.DPOTrainer, max_steps=1, max_length=3)
    with pytest.warns(fl.FeedlineWarning, match="no token with loss"):
        found = tiny.recorded(dpo(tmp_path, PAIRS, max_steps=1, max_length=3))
    assert found == tiny.recorded(theirs)
    assert len(found["batches"][0]["input_ids"]) == 2 * 2


class TestOnTwoRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def results(on_ranks):
        return on_ranks("with_trl", 2)

    # Each has four steps left. Of SFT's, which have two batches, one is cut by an epoch's end.
    @pytest.mark.parametrize(("case", "batches"), [("sft_resumed", 7), ("dpo_resumed", 4)])
    def test_a_job_that_is_killed_resumes_to_the_same_batches_and_weights(
        self, results, case, batches
    ):
        assert_resumed(results[case], batches)

    def test_ranks_with_unequal_rows_train_and_evaluate_as_one_does(self, results, tmp_path):
        for case, (weights, metrics) in job.uneven(tmp_path).items():
            wanted = figures(metrics)
            if case.startswith("sft"):  # TRL averages that over ranks, and not over tokens.
                del wanted["eval_loss"]
            for found_weights, found in (rank[case] for rank in results["uneven"]):
                assert found_weights == pytest.approx(weights, abs=1e-6), case
                assert {name: found[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("make", "data", "kind", "name"),
    [
        (sft, COMPLETIONS, trl.SFTTrainer, "_prepare_dataset"),
        (dpo, PAIRS, trl.DPOTrainer, "_prepare_dataset"),
        (dpo, PAIRS, trl.DPOTrainer, "_precompute_ref_logps"),
    ],
)
def test_a_trl_that_lacks_a_private_method_is_refused(
    tmp_path, monkeypatch, make, data, kind, name
):
    monkeypatch.delattr(kind, name)
    with pytest.raises(fl.MissingExtraError, match=f"{kind.__name__}.{name}, which trl"):
        make(tmp_path, data)
