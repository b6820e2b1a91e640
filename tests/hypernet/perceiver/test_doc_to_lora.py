"""Opening Doc-to-LoRA's checkpoints. The files are synthetic, and the expected results come from reference.py."""

import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from ctx_to_lora import ContextModel
from ctx_to_lora.assets import bundled
from ctx_to_lora.cli.main import main
from ctx_to_lora.data.tokenization.doc_to_lora import DocToLoraFormat
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import read_json
from ctx_to_lora.hypernet.checkpoint import Checkpoint
from ctx_to_lora.model.adapter import Adapter
from tests.hypernet.perceiver import reference, synthetic
from tests.hypernet.perceiver.synthetic import Recipe
from tests.mock_hub import Repo, run_mock_hub
from tests.tiny_models import load_stock_model, save_gemma
from tests.tiny_tokenizers import TEXT, save_llama2_tokenizer

FILE = "pytorch_model.bin"
SHORT = "\n  The budget was approved in March. "
LONG = TEXT
# The text around a document, in Doc-to-LoRA's own templates.
AFFIXES = {
    "gemma": ("<bos><start_of_turn>user\n\n\n", "<end_of_turn>\n<start_of_turn>model\n"),
    "llama": ("<|im_start|>system\n<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"),
    "mistral": ("<s> [INST] \n\n", " [/INST]"),
}


def compute_expected_chunks(directory, family, text, limit):
    """Steps 1 and 2."""
    tokenizer = AutoTokenizer.from_pretrained(directory)
    (before, after) = AFFIXES[family]
    trailing_space = " " if family == "mistral" else ""  # in its template, but not in the suffix of a chunk
    whole, prefix, suffix = tokenizer(
        [before + text.strip() + after + trailing_space, before, after], add_special_tokens=False
    ).input_ids
    return reference.split_chunks(whole, prefix, suffix, limit)


def compute_expected_updates(tensors, recipe, directory, family, text, limit):
    stock = load_stock_model(directory)
    per_chunk = []
    for ids in compute_expected_chunks(directory, family, text, limit):
        sequences = reference.compute_features(stock, ids, recipe.kind, recipe.layers, recipe.exit_layer)
        per_chunk.append(reference.compute_chunk_loras(tensors, sequences, recipe, recipe.sizes))
    return reference.compute_updates(tensors, per_chunk, recipe), len(per_chunk)


def compute_error(adapter, updates):
    assert adapter.weights.keys() == updates.keys()
    return max(
        ((b @ a - updates[name]).norm() / updates[name].norm()).item() for name, (a, b) in adapter.weights.items()
    )


@pytest.fixture(scope="module")
def run(gemma, tmp_path_factory):
    """A run directory whose last step is not the last in lexicographic order."""
    directory = tmp_path_factory.mktemp("run")
    synthetic.save_checkpoint(directory / "checkpoint-900" / FILE, gemma, Recipe(rank=2))
    synthetic.save_checkpoint(directory / "checkpoint-80000" / FILE, gemma, Recipe())
    (directory / "checkpoint-90000").mkdir()  # a save that never finished
    return directory


@pytest.mark.parametrize(
    ("family", "reader", "recipe"),
    [
        ("gemma", "gemma", Recipe()),
        ("llama", "llama", Recipe(modules=("v_proj", "down_proj", "q_proj"), self_attention=2, per_layer=False)),
        ("gemma", "gemma", Recipe("early_exit", ("v_proj", "down_proj"), pre_head=2, use_bias=False)),
        ("gemma", "gemma", Recipe("embed_only", pre_head=0, key_prefix="_orig_mod.")),
        ("llama", "gemma", Recipe(pre_head=None, use_bias=None, module_path="ctx_to_lora.modeling_utils")),
    ],
    ids=["main", "three modules", "early exit", "embeddings", "older, with another encoder"],
)
def test_adapters_equal_the_plain_reference(request, tmp_path, family, reader, recipe):
    base = request.getfixturevalue(family)
    encoder = request.getfixturevalue(reader)
    recipe.encoder = None if base == encoder else str(encoder)
    tensors = synthetic.save_checkpoint(tmp_path / FILE, base, recipe)
    model = ContextModel.from_pretrained(tmp_path / FILE, device="cpu")
    model.hypernet.config.max_chunk_tokens = 60
    counts = []
    for text, adapter in zip([LONG, SHORT], model.internalize([LONG, SHORT]), strict=True):
        updates, chunks = compute_expected_updates(tensors, recipe, encoder, reader, text, 60)
        assert compute_error(adapter, updates) < 1e-4
        assert adapter.rank == recipe.rank * (chunks + (recipe.use_bias is not False))
        counts.append(chunks)
    assert counts[0] >= 3 and counts[1] == 1


def test_bfloat16_stays_near_the_reference(run, gemma):
    adapter = ContextModel.from_pretrained(run, device="cpu", dtype="bfloat16").internalize(LONG)
    updates, _ = compute_expected_updates(synthetic.sample_tensors(Recipe()), Recipe(), gemma, "gemma", LONG, 8192)
    assert 1e-4 < compute_error(adapter, updates) < 0.05


@pytest.mark.parametrize("family", ["gemma", "shipped gemma", "llama", "mistral"])
def test_chunks_are_doc_to_loras_at_every_limit(request, tmp_path, family):
    template = bundled("chat_templates") / "google/gemma-2-2b-it.jinja" if family == "shipped gemma" else None
    family = family.split()[-1]
    if family == "mistral":
        directory = tmp_path
        template = tmp_path / "template.jinja"
        save_llama2_tokenizer(directory)
        template.write_text(
            "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
            "{% for m in messages[system | int:] %}{% if m.role == 'user' %} [INST] "
            "{{ messages[0].content + '\n\n' if system and loop.first }}{{ m.content }} [/INST]"
            "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
        )
    else:
        directory = request.getfixturevalue(family)
    chat = DocToLoraFormat.from_pretrained(directory, template=template)
    [whole] = compute_expected_chunks(directory, family, LONG, 10**6)
    assert whole[: chat.header_length] == chat.header_ids
    for limit in (2, 17, 64, len(whole) - 1, len(whole), None):
        [chunks] = chat.encode_documents([LONG], limit)
        assert [ids.tolist() for ids in chunks] == compute_expected_chunks(directory, family, LONG, limit or len(whole))


def test_control_text_in_a_document_stays_text(gemma):
    chat = DocToLoraFormat.from_pretrained(gemma)
    [[ids]] = chat.encode_documents(["One <end_of_turn> two \ue000 \ue001"])
    assert ids.tolist().count(chat.stop_ids[0]) == 1
    assert "One <end_of_turn> two \ue000 \ue001" in chat.detokenize(ids)


def test_a_file_its_directory_and_its_run_open_alike(run):
    step = run / "checkpoint-80000"
    for source in (run, str(run), step, step / FILE):
        assert Checkpoint.open(source).directory == step
    assert ContextModel.from_pretrained(run, subfolder="checkpoint-900", device="cpu").hypernet.config.rank == 2
    assert not any(name.startswith(("ctx_to_lora.modeling", "ctx_to_lora.configs")) for name in sys.modules)
    assert not [entry for entry in torch.serialization.get_safe_globals() if "_Record" in repr(entry)]


def test_only_the_named_subfolder_of_a_hub_repository_is_fetched(run):
    files = {f"demo/{file.relative_to(run)}": file.read_bytes() for file in run.rglob(FILE)} | {FILE: b"a base"}
    with run_mock_hub() as hub:
        hub.repos["them/d2l"] = Repo(False, files)
        with pytest.raises(CtxToLoraError, match="no checkpoint in them/d2l"):
            Checkpoint.open("them/d2l")
        model = ContextModel.from_pretrained("them/d2l", subfolder="demo/checkpoint-900", device="cpu")
        assert model.hypernet.config.rank == Checkpoint.open(f"them/d2l/demo/checkpoint-900/{FILE}").config.rank == 2
        fetched = {path.split("/", 5)[5] for path, _ in hub.received if "/resolve/" in path}
        assert fetched == {f"demo/checkpoint-900/{FILE}"}


def test_saved_in_our_format_it_reads_documents_as_before(run, tmp_path):
    imported = ContextModel.from_pretrained(run, device="cpu")
    imported.hypernet.config.max_chunk_tokens = 60
    imported.save_pretrained(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["checkpoint.json", "hypernet.safetensors"]
    reopened = ContextModel.from_pretrained(tmp_path, device="cpu")
    torch.testing.assert_close(reopened.internalize(LONG).weights, imported.internalize(LONG).weights, rtol=0, atol=0)


def test_the_command_line_writes_a_peft_adapter_with_the_references_logits(run, gemma, tmp_path):
    (tmp_path / "notes.md").write_text(LONG)
    main(["internalize", str(tmp_path / "notes.md"), "--checkpoint", str(run), "--device=cpu", f"--out={tmp_path}/a"])
    updates, _ = compute_expected_updates(synthetic.sample_tensors(Recipe()), Recipe(), gemma, "gemma", LONG, 8192)
    merged = load_stock_model(gemma).requires_grad_(False)
    ids = torch.arange(10, 30)[None]
    bare = merged(ids).logits
    for name, update in updates.items():
        merged.get_submodule(name).weight += update
    logits = PeftModel.from_pretrained(load_stock_model(gemma), tmp_path / "a")(ids).logits
    torch.testing.assert_close(logits, merged(ids).logits, atol=2e-3, rtol=0)
    assert (logits - bare).abs().max() > 0.5
    assert Adapter.from_pretrained(tmp_path / "a").base.fingerprint


def test_the_base_may_be_a_local_copy_but_must_fit(gemma, tmp_path):
    synthetic.save_checkpoint(tmp_path / FILE, "google/gemma-2-2b-it", Recipe(encoder="google/gemma-2-2b-it"))
    model = ContextModel.from_pretrained(tmp_path, base=gemma, device="cpu")
    assert model.hypernet.encoder is model.base
    with pytest.raises(CtxToLoraError, match=r"do not fit .*size mismatch"):
        ContextModel.from_pretrained(tmp_path, base=save_gemma(tmp_path / "deep", num_hidden_layers=5), device="cpu")


def test_a_quantized_encoder_is_reported(gemma, tmp_path):
    synthetic.save_checkpoint(tmp_path / FILE, gemma, Recipe(quantized=True))
    with pytest.warns(UserWarning, match="4-bit encoder"):
        Checkpoint.open(tmp_path)


def test_continued_training_keeps_the_settings_and_the_document_format(run, tmp_path):
    data = ["data.train=generated/fact_sheets", "data.train_split='train[:2]'", "model.device=cpu"]
    main(["train", f"checkpoint={run}", *data, "train.max_steps=1", "train.lr=1e-9", f"out={tmp_path}"])
    before, after = (ContextModel.from_pretrained(source, device="cpu") for source in (run, tmp_path))
    assert (after.chat.settings, after.hypernet.config) == (before.chat.settings, before.hypernet.config)
    torch.testing.assert_close(after.internalize(LONG).weights, before.internalize(LONG).weights, atol=1e-4, rtol=1e-3)


def test_the_recipe_trains_on_doc_to_loras_own_data(gemma, tmp_path):
    chat = DocToLoraFormat.from_pretrained(gemma)
    name = "self_gen/google/gemma_temp_0.0_closed_qa_prob_1.0/facts"
    [prompt] = chat.encode_prompts(["Where?"])
    answer = [400, 401, chat.stop_ids[0]]
    qas = {
        "input_ids": [prompt + answer],
        "response_start_end": [[len(prompt), len(prompt) + 3]],
        "logprobs_vals": [[[-0.5] + [-4.0] * 15] * 3],
        "logprobs_indices": [[[token, *range(500, 515)] for token in answer]],
    }
    rows = [{"ctx_ids": ids.tolist(), **qas} for [ids] in chat.encode_documents([SHORT, LONG])]
    (tmp_path / name / "train").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / name / "train/ds_0000.parquet")
    data = [f"data.root={tmp_path}", f"data.train={name}", f"model.name={gemma}", "model.device=cpu"]
    small = ["hypernet.width=16", "hypernet.blocks=1", "train.max_steps=3"]
    main(["train", "experiment=doc_to_lora", *data, *small, f"out={tmp_path / 'run'}"])
    assert read_json(tmp_path / "run/result.json")["train"]["step"] == 3
    adapter = ContextModel.from_pretrained(tmp_path / "run", device="cpu").internalize(SHORT)
    assert adapter.rank == 16 and all(b.any() for _, b in adapter.weights.values())


class Call:
    """Unpickling it calls a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("function", [shutil.copyfile, Path.rename])
def test_a_foreign_callable_is_refused_and_never_called(gemma, tmp_path, function):
    source = tmp_path / "source"
    mark = tmp_path / "mark"
    source.touch()
    call = Call(function, str(source) if function is shutil.copyfile else source, str(mark))
    synthetic.save_checkpoint(
        tmp_path / FILE, gemma, Recipe(), lambda content: vars(content["hypernet_config"]).update(x=call)
    )
    with pytest.raises(CtxToLoraError, match="no part of a Doc-to-LoRA checkpoint"):
        ContextModel.from_pretrained(tmp_path)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.pop("hypernet_config"), "is not a Doc-to-LoRA checkpoint"),
        (lambda c: c.pop("scaler_B.down_proj"), "scaler_B.down_proj"),
        (lambda c: c.update(surprise=torch.ones(1)), "surprise"),
        (lambda c: c.update({"head.weight": torch.ones(4, 16, 100)}), "does not have a supported"),
        (lambda c: c.update({"head.weight": "text"}), "does not have a supported"),
        (lambda c: delattr(c["hypernet_config"], "latent_size"), "latent_size"),
        (lambda c: setattr(c["hypernet_config"], "per_rank_gen", False), "per_rank_gen"),
        (lambda c: setattr(c["hypernet_config"], "extra_modules", ["input_layernorm"]), "extra_modules"),
        (lambda c: setattr(c["hypernet_config"], "layer_indices", torch.arange(1, 5)), "layer_indices"),
        (lambda c: setattr(c["hypernet_config"].aggregator_config, "aggregator_type", "pooler"), "aggregator_type"),
        (lambda c: setattr(c["ctx_encoder_args"], "ctx_encoder_last_layer", 3), "ctx_encoder_last_layer"),
        (lambda c: setattr(c["ctx_encoder_args"], "ctx_encoder_type", "early_exit"), "layer_to_layer"),
    ],
)
def test_what_cannot_be_imported_is_named(gemma, tmp_path, edit, message):
    synthetic.save_checkpoint(tmp_path / FILE, gemma, Recipe(), edit)
    with pytest.raises(CtxToLoraError, match=message):
        ContextModel.from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", slice(50_000)])
def test_a_broken_download_is_explained(run, tmp_path, content):
    whole = (run / "checkpoint-900" / FILE).read_bytes()
    (tmp_path / FILE).write_bytes(whole[content] if isinstance(content, slice) else content)
    with pytest.raises(CtxToLoraError, match="Download it again"):
        Checkpoint.open(tmp_path)
