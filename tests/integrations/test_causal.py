"""Packed rows and shifted labels, under Trainer."""

import os
from unittest import mock

import pytest
import torch
import transformers
from integrations.jobs import tiny

import feedline as fl
from feedline.integrations.transformers import Trainer

pytestmark = pytest.mark.usefixtures("light_training")

DOCUMENTS = fl.source([{"input_ids": list(range(3 + n, 6 + n + n % 4))} for n in range(8)])


def model_of(kind, **settings):
    torch.manual_seed(0)
    sizes = tiny.SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def trainer_of(folder, data, model=None, more=None, **settings):
    args = tiny.arguments(transformers.TrainingArguments, folder, max_steps=1, **settings)
    return Trainer(model or tiny.language_model(), args, train_dataset=data, **more or {})


def depends_on_its_neighbour(trainer):
    def logits(neighbour):
        rows = fl.source([{"input_ids": neighbour}, {"input_ids": [20, 21, 22]}]).pack(6)
        return torch.tensor(trainer.predict(rows, ignore_keys=["cache"]).predictions[0, 3:])

    return not torch.allclose(logits([3, 4, 5]), logits([30, 31, 32]), atol=1e-6)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_document_does_not_depend_on_its_neighbour(tmp_path, kind, attention):
    model = model_of(kind, attn_implementation=attention)
    assert not depends_on_its_neighbour(trainer_of(tmp_path, None, model))


@pytest.mark.parametrize(
    ("kind", "config", "settings", "reason"),
    [
        ("bloom", {}, {}, "takes no position_ids"),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "initializer_range": 0.5},
            {},
            "do not restart",
        ),
        ("llama", {}, {"use_cache": True}, "use_cache"),
    ],
)
def test_where_it_does_a_warning_says_why(tmp_path, kind, config, settings, reason):
    trainer = trainer_of(tmp_path, None, model_of(kind, **config), **settings)
    with pytest.warns(fl.FeedlineWarning, match=reason):
        assert depends_on_its_neighbour(trainer)


def test_a_collator_that_adds_a_mask_draws_the_warning_in_training(tmp_path):
    more = {"data_collator": transformers.DataCollatorWithPadding(tiny.tokenizer())}
    trainer = trainer_of(tmp_path, DOCUMENTS.pack(4), more=more, gradient_accumulation_steps=2)
    with pytest.warns(fl.FeedlineWarning, match="attention_mask"):
        trainer.train()


@mock.patch.dict(os.environ)  # Transformers 4 leaves the precision there, for all later trainers.
def test_the_check_is_quiet_in_half_precision_and_changes_no_dropout(tmp_path):
    def weights(data):
        model = tiny.language_model(attention_dropout=0.5)
        return tiny.recorded(trainer_of(tmp_path, data, model, bf16=True))["weights"]

    packed = DOCUMENTS.pack(8)
    unknown = fl.source(list(packed.rows())).map(dict)  # Nothing shows that these are packed.
    assert weights(packed) == weights(unknown)


def test_the_inputs_of_varlen_fit_the_rows_that_are_valid(tmp_path):
    loader = fl.Loader(DOCUMENTS.take(2).pack(8), 3, last="pad", varlen=True)
    (batch,) = tiny.recorded(trainer_of(tmp_path, loader))["batches"]
    assert batch["cu_seq_lens_q"] == batch["cu_seq_lens_k"] == [0, 3, 7, 8]
    assert (batch["max_length_q"], batch["seq_idx"]) == (4, [[0, 0, 0, 1, 1, 1, 1, 2]])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_shifted_labels_are_not_shifted_again(tmp_path, kind, smoothing):
    def loss(shift):
        trainer = trainer_of(tmp_path, None, model_of(kind), label_smoothing_factor=smoothing)
        return trainer.evaluate(DOCUMENTS.pack(40, mode="whole", shift=shift))["eval_loss"]

    assert loss(shift=True) == pytest.approx(loss(shift=False))


def test_a_loss_function_gets_the_labels_as_the_pipeline_made_them(tmp_path):
    seen = []

    def loss(outputs, labels, **_):
        seen.extend(labels.tolist())
        return outputs.logits.sum()

    data = DOCUMENTS.pack(8, shift=True).take(2)
    trainer_of(tmp_path, data, more={"compute_loss_func": loss}).train()
    assert seen == [row["labels"] for row in data.rows()]


def test_shifted_labels_are_not_left_to_a_collator(tmp_path):
    more = {
        "data_collator": transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    }
    with pytest.raises(fl.ArgumentError, match="shift=True"):
        trainer_of(tmp_path, DOCUMENTS.pack(8, shift=True), more=more).train()
