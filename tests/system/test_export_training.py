"""What `datasets` and TRL's SFTTrainer read from exported files."""

import asyncio

import datasets
import pytest
import transformers
from trl import SFTConfig, SFTTrainer

from rollout_client.sft import Export
from rollout_client.sft_files import write_rows
from tests.support.export_groups import generate_export_groups
from tests.support.models import decode_ids, load_qwen_template, read_template

VOCABULARY_SIZE = 64


@pytest.fixture(scope="module")
def groups():
    return asyncio.run(generate_export_groups())


def load_dataset(path):
    read = datasets.Dataset.from_parquet if path.suffix == ".parquet" else datasets.Dataset.from_json
    return read(str(path), cache_dir=str(path.parent / "cache"))


def train_one_epoch(path, **options):
    """Train a tiny model on the file `path`, and return the sorted (ids, mask) pairs that the model received."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=load_qwen_template().tokenizer.reference,
        eos_token="<|im_end|>",
        chat_template=read_template("qwen2_5"),
    )
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY_SIZE, **sizes))
    options |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    config = SFTConfig(str(path.parent), max_length=None, num_train_epochs=1, per_device_train_batch_size=3, **options)
    trained_rows = []
    initial_weights = model.lm_head.weight.detach().clone()

    class RecordingSftTrainer(SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            for ids, labels, mask in zip(inputs["input_ids"], inputs["labels"], inputs["attention_mask"], strict=True):
                assert (labels[mask == 0] == -100).all()
                assert ((labels == ids) | (labels == -100)).all()
                trained_rows.append((ids[mask == 1].tolist(), (labels[mask == 1] != -100).int().tolist()))
            # After recording, map the ids into a small vocabulary, which trains faster.
            for name in ("input_ids", "labels"):
                inputs[name] = inputs[name].where(inputs[name] < 0, inputs[name] % VOCABULARY_SIZE)
            return super().compute_loss(model, inputs, *args, **kwargs)

    RecordingSftTrainer(model, config, train_dataset=load_dataset(path), processing_class=tokenizer).train()
    assert not model.lm_head.weight.equal(initial_weights)
    return sorted(trained_rows)


def get_ids_and_masks(groups):
    """Return the sorted (ids, mask) pairs of the segments of each group's first trajectory."""
    segments = [segment for group in groups for segment in group.trajectories[0].segments]
    return sorted((segment.token_ids.tolist(), segment.loss_mask.tolist()) for segment in segments)


def decode_trained_tokens(ids, mask):
    return decode_ids([token_id for token_id, is_trained in zip(ids, mask, strict=True) if is_trained])


@pytest.mark.parametrize("name", ["sft.jsonl", "sft.parquet"])
def test_token_rows_train_exactly_the_recorded_ids_and_mask(groups, tmp_path, name):
    write_rows(tmp_path / name, Export("tokens").rows(groups))
    assert train_one_epoch(tmp_path / name) == get_ids_and_masks(groups)


@pytest.mark.parametrize("name", ["sft.jsonl", "sft.parquet"])
def test_chat_rows_train_each_completion_once_in_its_original_context(groups, tmp_path, name):
    assert any(turn.condensed_results for turn in groups[1].trajectories[0].turns)
    write_rows(tmp_path / name, Export().rows(groups))
    actual = train_one_epoch(tmp_path / name, assistant_only_loss=True)
    expected = get_ids_and_masks(groups)
    # The template ends a turn with a newline, which the model did not sample.
    assert [decode_ids(ids) for ids, _ in actual] == [decode_ids(ids) + "\n" for ids, _ in expected]
    trained_texts = [decode_trained_tokens(ids, mask).replace("<|im_end|>\n", "<|im_end|>") for ids, mask in actual]
    assert trained_texts == [decode_trained_tokens(ids, mask) for ids, mask in expected]
    assert any(
        '"name": "extract_condensed"' in decode_trained_tokens(ids, mask) and "[condensed block" in decode_ids(ids)
        for ids, mask in actual
    )


def test_messages_rows_give_weight_0_to_assistant_messages_in_the_prompt(groups, tmp_path):
    path = tmp_path / "sft.jsonl"
    write_rows(path, Export("messages").rows(groups[2:]))
    assert [message.get("weight") for message in load_dataset(path)[0]["messages"]] == [None, 0, None, None]
    assert [ids[:-1] for ids, _ in train_one_epoch(path)] == [ids for ids, _ in get_ids_and_masks(groups[2:])]


def test_datasets_reads_a_large_file_whose_last_rows_have_new_types(groups, tmp_path):
    def get_sort_key(row):
        return row["task_id"], len(row["prompt"])

    (row_without_tools,) = Export().rows(groups[2:])
    long_completion = [{"role": "assistant", "content": "x" * 10**5}]
    rows = [row_without_tools | {"task_id": f"t{index}", "completion": long_completion} for index in range(120)]
    rows += Export().rows(groups[:2])
    path = tmp_path / "sft.jsonl"
    write_rows(path, rows)
    assert sorted(load_dataset(path), key=get_sort_key) == sorted(rows, key=get_sort_key)
