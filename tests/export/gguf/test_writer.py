"""What is in a GGUF file, and how its precisions are chosen."""

import json
import re
import shutil

import gguf
import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.export import export, export_base, weights
from ctx_to_lora.export.gguf.quantization import encode_tensor
from ctx_to_lora.export.weights import Weight, compute_total_error
from tests.export.cases import (
    build_random_adapter,
    compute_reference_logits,
    log_probability_gap,
    needs_llama_cpp,
    read_tensors,
    serve_model,
)
from tests.tiny_models import load_stock_model, save_gemma, save_llama


def measure_error(path, directory, adapter):
    """A naive measurement: what the file adds to each `down_proj`, projected onto its LoRA's subspace."""
    stored = read_tensors(path)
    base = load_stock_model(directory)
    changes = []
    deltas = []
    for name, (a, b) in adapter.weights.items():
        added = stored[f"blk.{name.split('.')[2]}.ffn_down.weight"][1] - base.get_submodule(name).weight.detach()
        changes.append(b @ b.pinverse() @ added @ a.pinverse() @ a - b @ a)
        deltas.append(b @ a)
    return float(torch.stack(changes).norm() / torch.stack(deltas).norm())


@pytest.mark.parametrize(
    ("quant", "size", "kept_as"),
    [
        ("q4_0", 1.0, "q4_0"),
        ("q4_0", 0.05, "q8_0"),
        ("q8_0", 0.05, "q8_0"),
        ("q8_0", 3e-3, "f16"),
        ("f16", 5e-5, "f32"),
    ],
)
def test_adapted_tensors_get_the_coarsest_precision_that_keeps_the_adapter(llama, quant, size, kept_as, tmp_path):
    adapter = build_random_adapter(llama, size, ranks=(8,), only="down_proj")
    exported = export(adapter, tmp_path / "model.gguf", to="gguf", quant=quant)
    stored = read_tensors(tmp_path / "model.gguf")
    assert exported.adapted == {kept_as: 4}
    assert (stored["blk.0.ffn_down.weight"][0], stored["blk.0.ffn_up.weight"][0]) == (kept_as.upper(), quant.upper())
    assert exported.error == pytest.approx(measure_error(tmp_path / "model.gguf", llama, adapter), rel=0.02)
    assert exported.error < 0.05


def test_a_higher_limit_gives_the_precision_that_was_asked_for_and_reports_its_cost(llama, tmp_path):
    exported = export(
        build_random_adapter(llama, 1e-3), tmp_path / "model.gguf", to="gguf", quant="q4_0", max_error=100
    )
    assert exported.adapted == {"q4_0": 28}
    assert exported.error > 1


@pytest.mark.parametrize("seed", range(10))
def test_the_error_is_the_share_of_the_lora_that_is_missing(seed):
    torch.manual_seed(seed)
    rows, columns, rank = torch.randint(1, 40, (3,)).tolist()
    base = torch.randn(rows, columns)
    a = torch.randn(rank, columns)
    b = torch.randn(rows, rank)
    share = seed / 9
    rounding = Weight(base, (a, b)).measure_rounding("any", base + (1 - share) * b @ a)
    assert compute_total_error([rounding]) == pytest.approx(share, abs=1e-4)


def test_an_adapter_that_changes_nothing_gives_the_base(llama, tmp_path):
    exported = export(build_random_adapter(llama).scaled(0), tmp_path / "model.gguf", to="gguf")
    assert (exported.adapted, exported.error) == ({"q8_0": 28}, 0)


@pytest.mark.parametrize("output_path", ["merged", "model.gguf"])
def test_blockwise_conversion_gives_identical_bytes(llama, output_path, tmp_path, monkeypatch):
    def export_and_read(directory):
        export(build_random_adapter(llama), tmp_path / directory / output_path, to=output_path.rpartition(".")[2])
        return [file.read_bytes() for file in sorted((tmp_path / directory).rglob("model.*"))]

    whole = export_and_read("whole")
    monkeypatch.setattr(weights, "BLOCK_VALUES", 1000)
    assert whole and export_and_read("blocks") == whole


@pytest.mark.parametrize("seed", range(5))
def test_q8_0_is_the_gguf_packages_byte_for_byte(seed):
    torch.manual_seed(seed)
    rows = torch.randn(200, 96) * 10.0 ** torch.randint(-9, 4, (200, 1))
    rows[:50] = torch.randint(-253, 254, (50, 96)) / 2  # halves, at a scale of one
    rows[:50, ::32] = 127
    rows[50] = 0
    rows[:25, 1] = torch.tensor(0.5).nextafter(torch.tensor(0.0))
    kind = gguf.GGMLQuantizationType.Q8_0
    for tensor in (rows, rows.bfloat16()):
        assert encode_tensor(tensor, kind).tobytes() == gguf.quantize(tensor.float().numpy(), kind).tobytes()


def test_rows_that_cannot_be_quantized_stay_float(tmp_path):
    export_base(save_llama(tmp_path / "base", intermediate_size=72), tmp_path / "base.gguf", quant="q4_0")
    types = {name: kind for name, (kind, _) in read_tensors(tmp_path / "base.gguf").items()}
    names = ["blk.0.ffn_down.weight", "blk.0.ffn_up.weight", "output.weight", "output_norm.weight"]
    assert [types[name] for name in names] == ["F16", "Q4_0", "Q8_0", "F32"]


@needs_llama_cpp
@pytest.mark.parametrize(("size", "kept_as"), [(1.0, {"q4_k", "q6_k"}), (2e-4, {"f16"})])
def test_k_quants_are_measured_like_the_rest(size, kept_as, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    directory = save_gemma(tmp_path / "base", initializer_range=0.02, **shape)
    adapter = build_random_adapter(directory, size, ranks=(8,), only="down_proj")
    output_path = tmp_path / "out" / "model.gguf"
    exported = export(adapter, output_path, to="gguf", quant="Q4_K_M")
    assert set(exported.adapted) == kept_as
    assert read_tensors(output_path)["blk.0.ffn_up.weight"][0] == "Q4_K"
    assert exported.error == pytest.approx(measure_error(output_path, directory, adapter), rel=0.02)
    assert sorted(file.name for file in output_path.parent.iterdir()) == ["model.Modelfile", "model.gguf"]
    with serve_model(output_path) as url:
        assert log_probability_gap(url, compute_reference_logits(directory, adapter)) < 0.3


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_activation": "relu"},
        {"layer_types": ["full_attention"] * 4},
        {"final_logit_softcapping": None},
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    ],
)
def test_a_base_that_llama_cpp_would_run_differently_is_refused(gemma, changes, tmp_path):
    config = shutil.copytree(gemma, tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(CtxToLoraError, match=r"llama\.cpp cannot run"):
        export_base(tmp_path / "base", tmp_path / "base.gguf")


def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(llama, tmp_path):
    backend = AutoTokenizer.from_pretrained(llama).backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(False)])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(shutil.copytree(llama, tmp_path / "base"))
    with pytest.raises(CtxToLoraError, match="cannot write as GGUF"):
        export_base(tmp_path / "base", tmp_path / "base.gguf")


def test_the_file_holds_no_local_path(llama, tmp_path):
    export(build_random_adapter(llama), tmp_path / "notes.gguf", to="gguf-adapter")
    assert str(llama).encode() not in (tmp_path / "notes.gguf").read_bytes()
    assert gguf.GGUFReader(tmp_path / "notes.gguf").fields["general.name"].contents() == "notes"


def test_the_modelfile_reproduces_the_bases_prompt(base_directory, tmp_path):
    export_base(base_directory, tmp_path / "my model.gguf")
    chat = ChatFormat.from_pretrained(base_directory)
    modelfile = (tmp_path / "my model.Modelfile").read_text()
    opening, closing = re.search(r'else }}{{ (".*?") }}.*?Content }}{{ (".*?") }}', modelfile).groups()
    prompt = json.loads(opening) + "Who?" + json.loads(closing)
    assert chat.tokenizer(prompt)["input_ids"] == chat.encode_prompts(["Who?"])[0]
    assert modelfile.startswith('FROM "./my model.gguf"\n')
    assert f'PARAMETER stop "{chat.detokenize(chat.stop_ids[:1])}"' in modelfile
