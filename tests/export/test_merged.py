"""Merged models, and the PEFT directories that they are made from."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from ctx_to_lora import Adapter, CtxToLoraError
from ctx_to_lora.cli.main import main
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.export import export
from tests.export.cases import IDS, build_random_adapter, compute_reference_logits, read_tensors
from tests.tiny_models import load_stock_model, save_llama
from tests.tiny_tokenizers import TEXT


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("ranks", [(1,), (64,), (3, 24, 100)])
def test_peft_and_merged_forms_give_our_logits_at_any_rank(base_directory, ranks, tmp_path):
    adapter = build_random_adapter(base_directory, ranks=ranks)
    expected = compute_reference_logits(base_directory, adapter)
    adapter.save_pretrained(tmp_path / "adapter")
    assert_same_logits(
        PeftModel.from_pretrained(load_stock_model(base_directory), tmp_path / "adapter")(IDS).logits[0], expected
    )
    export(tmp_path / "adapter", tmp_path / "merged", to="merged")
    assert_same_logits(compute_reference_logits(tmp_path / "merged"), expected)
    assert (compute_reference_logits(base_directory) - expected).abs().max() > 1


def test_a_merged_document_of_several_chunks_answers_as_the_library_does(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model.hypernet, "config", replace(model.hypernet.config, max_chunk_tokens=64))
    assert len(model.chat.encode_documents([TEXT], 64)[0]) > 2
    adapter = model.internalize(TEXT)
    export(adapter, tmp_path, to="merged")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Who leads?"}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = load_stock_model(tmp_path).generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    (actual,) = model.generate_ids(model.chat.encode_prompts(["Who leads?"]), [adapter], SamplingParams(8), None)
    assert ids.tolist() == actual
    assert_same_logits(compute_reference_logits(tmp_path), compute_reference_logits(model.base.identity.name, adapter))
    assert (compute_reference_logits(tmp_path) - compute_reference_logits(model.base.identity.name)).abs().max() > 0.1
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == model.chat.stop_ids


@pytest.mark.parametrize(
    "options",
    [{"lora_alpha": 32}, {"use_rslora": True}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}}],
)
def test_a_run_directory_with_another_tools_adapter(llama, options, tmp_path, capsys):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    trained = get_peft_model(load_stock_model(llama), config).eval()
    trained.save_pretrained(tmp_path / "run" / "adapter")
    (tmp_path / "run" / "adapter" / "chat_template.jinja").write_text("{{ messages[-1].content }}<|im_end|>")
    main(["export", str(tmp_path / "run"), "--to", "merged", "--out", str(tmp_path / "merged")])
    assert "28 at f32" in capsys.readouterr().out
    assert_same_logits(compute_reference_logits(tmp_path / "merged"), trained(IDS).logits[0])
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == "{{ messages[-1].content }}<|im_end|>"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"peft_type": "IA3"}, "not a plain LoRA"),
        ({"r": 4}, "not of the rank 4"),
        ({"lora_alpha": "8"}, "damaged"),
        ({"alpha_pattern": {"(": 1}}, "damaged"),
    ],
)
def test_a_peft_directory_that_would_be_misread_is_refused(llama, changes, cause, tmp_path):
    build_random_adapter(llama).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(CtxToLoraError, match=cause):
        Adapter.from_pretrained(tmp_path)


@pytest.fixture(scope="module")
def ones(llama, tmp_path_factory):
    """A bfloat16 base in which one matrix is all ones, and a factory for adapters that add a constant to it."""
    directory = tmp_path_factory.mktemp("ones") / "base"
    name = "model.layers.0.mlp.down_proj"
    base = load_stock_model(shutil.copytree(llama, directory)).bfloat16()
    base.get_submodule(name).weight.data.fill_(1)
    base.save_pretrained(directory)
    blank = build_random_adapter(directory)
    return lambda delta: replace(blank, weights={name: (torch.ones(1, 128), torch.full((64, 1), delta))})


@pytest.mark.parametrize(
    ("delta", "precision", "dtype"), [(2**-9, "f32", torch.float32), (0.5, "bf16", torch.bfloat16)]
)
def test_the_model_loads_in_a_precision_that_keeps_the_delta(ones, delta, precision, dtype, tmp_path):
    exported = export(ones(delta), tmp_path, to="merged")
    weight = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].mlp.down_proj.weight
    assert (exported.precision, weight.dtype) == (precision, dtype)
    assert (weight == 1 + delta).all()
    assert exported.error < 1e-3
    assert read_tensors(tmp_path)["model.embed_tokens.weight"][0] == torch.bfloat16


def test_a_second_merge_keeps_the_first(ones, tmp_path):
    export(ones(2**-9), tmp_path / "once", to="merged")
    export(ones(0.5), tmp_path / "twice", to="merged", base=tmp_path / "once")
    weight = AutoModelForCausalLM.from_pretrained(tmp_path / "twice").model.layers[0].mlp.down_proj.weight
    assert (weight.double() == 1.5 + 2**-9).all()


def test_a_merge_that_would_lose_the_delta_is_refused(ones, tmp_path):
    with pytest.raises(CtxToLoraError, match=r"bf16 would change 100\.0% of the adapter"):
        export(ones(2**-9), tmp_path / "out", to="merged", quant="bf16")
    with pytest.raises(CtxToLoraError, match=r"f32 would change 100\.0% of the adapter"):
        export(ones(2**-30), tmp_path / "out", to="merged")
    with pytest.raises(CtxToLoraError, match="gguf-adapter"):
        export(ones(2**-30), tmp_path / "out.gguf", to="gguf")
    with pytest.raises(CtxToLoraError, match="f16 would change"):
        export(ones(1e5), tmp_path / "out", to="merged", quant="f16")
    assert not list(tmp_path.iterdir())


def test_a_precision_that_was_asked_for_is_that_of_every_tensor(llama, tmp_path):
    export(build_random_adapter(llama), tmp_path, to="merged", quant="f16")
    assert {dtype for dtype, _ in read_tensors(tmp_path).values()} == {torch.float16}


def test_using_and_exporting_an_adapter_leave_the_base_bit_for_bit(model, base_directory, tmp_path):
    def capture_state():
        weights = [weight.flatten() for weight in model.base.model.parameters()]
        return torch.cat(weights).numpy().tobytes(), (base_directory / "model.safetensors").read_bytes()

    before = capture_state()
    adapter = model.internalize(TEXT)
    model.generate("Who?", adapter, max_new_tokens=2)
    export(adapter, tmp_path / "merged", to="merged")
    export(adapter, tmp_path / "model.gguf", to="gguf")
    assert capture_state() == before


def test_the_base_is_identified_by_its_weights(model, base_directory, tmp_path):
    adapter = model.internalize(TEXT)
    moved = replace(adapter, base=replace(adapter.base, name=str(tmp_path / "gone")))
    with pytest.raises(CtxToLoraError, match="--base"):
        export(moved, tmp_path / "out", to="merged")
    with pytest.raises(CtxToLoraError, match="was made for the base"):
        export(moved, tmp_path / "out", to="merged", base=save_llama(tmp_path / "other", seed=1))
    export(moved, tmp_path / "out", to="merged", base=shutil.copytree(base_directory, tmp_path / "copy"))
    assert_same_logits(compute_reference_logits(tmp_path / "out"), compute_reference_logits(base_directory, adapter))
