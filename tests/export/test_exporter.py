"""Properties of every export format: bad requests, existing files, failures, and memory."""

import os
import shutil
import tracemalloc
from itertools import accumulate

import pytest
import torch

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.export import export
from ctx_to_lora.export.weights import Weight
from tests.export.cases import build_random_adapter
from tests.tiny_models import save_llama

OUTPUT_NAMES = {"merged": "out", "gguf": "out.gguf", "gguf-adapter": "out.gguf", "gguf-base": "out.gguf"}


@pytest.fixture(scope="module")
def adapter(llama):
    return build_random_adapter(llama)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("output_path", "options", "cause"),
    [
        ("out", {"to": "onnx"}, "choose one of merged"),
        ("out", {"to": "merged", "quant": "q8_0"}, "choose one of f32"),
        ("out.gguf", {"to": "gguf-adapter", "quant": "q8_0"}, "choose one of f32"),
        ("out", {"to": "gguf"}, "not a valid name for a GGUF file"),
        ("out.gguf", {"to": "gguf", "quant": "q4_k_m"}, "llama-quantize is not on the PATH"),
        ("out.gguf", {"to": "gguf", "max_error": float("nan")}, "zero or more"),
        ("out.gguf", {"to": "gguf"}, "no adapter in"),
    ],
)
def test_a_bad_request_is_refused_before_the_adapter_is_read(output_path, options, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CtxToLoraError, match=cause):
        export(tmp_path / "missing", tmp_path / output_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("to", OUTPUT_NAMES)
def test_an_earlier_export_is_replaced_only_when_asked_and_only_by_a_whole_one(adapter, to, tmp_path, monkeypatch):
    output_path = tmp_path / OUTPUT_NAMES[to]
    other = adapter.scaled(2)
    export(adapter, output_path, to=to)
    before = read_files(tmp_path)
    with pytest.raises(CtxToLoraError, match="already holds"):
        export(other, output_path, to=to)

    def fail_while_writing(weight, merged=Weight.merge_lora):
        if any(file.is_file() for file in tmp_path.rglob(".partial-*/*")):
            raise OSError("No space left on device")
        return merged(weight)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Weight, "merge_lora", fail_while_writing)
        export(other, output_path, to=to, overwrite=True)
    assert read_files(tmp_path) == before
    export(other, output_path, to=to, quant="f32", overwrite=True)
    overwritten = read_files(tmp_path)
    shutil.rmtree(tmp_path)
    export(other, output_path, to=to, quant="f32")
    assert overwritten == read_files(tmp_path)


def test_no_other_directory_is_merged_into(adapter, llama, tmp_path):
    adapter.save_pretrained(tmp_path / "adapter")
    export(adapter, tmp_path / "merged", to="merged")
    for directory in (shutil.copytree(llama, tmp_path / "base"), tmp_path / "adapter", tmp_path / "merged"):
        before = read_files(directory)
        with pytest.raises(CtxToLoraError, match="Choose another output path"):
            export(adapter, directory, to="merged", base=tmp_path / "merged", overwrite=True)
        assert read_files(directory) == before


def test_a_damaged_base_or_adapter_is_refused(adapter, llama, tmp_path):
    with pytest.raises(CtxToLoraError, match="not finite"):
        export(adapter.scaled(torch.nan), tmp_path / "out.gguf", to="gguf-adapter")
    narrow = save_llama(tmp_path / "narrow", intermediate_size=64)
    with pytest.raises(CtxToLoraError, match="does not fit"):
        export(adapter, tmp_path / "out", to="merged", base=narrow)
    shutil.copy(llama / "config.json", narrow)
    with pytest.raises(CtxToLoraError, match="do not match its config"):
        export(adapter, tmp_path / "out", to="merged", base=narrow)
    os.truncate(narrow / "model.safetensors", 10_000)
    with pytest.raises(CtxToLoraError, match="damaged"):
        export(adapter, tmp_path / "out", to="merged", base=narrow)


@pytest.fixture(scope="module")
def deep_adapter(tmp_path_factory):
    """Of every projection in a base of 40 MB, whose largest tensors are 1 MB."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12}
    return build_random_adapter(save_llama(tmp_path_factory.mktemp("deep"), **shape))


@pytest.mark.parametrize("to", ["merged", "gguf"])
def test_only_a_few_tensors_are_in_memory_at_once(deep_adapter, to, tmp_path):
    """Counted by allocation, since a long-lived process hides growth in memory that it freed earlier."""
    export(deep_adapter, tmp_path / "warm.gguf", to="gguf-adapter")
    tracemalloc.start()  # sees NumPy's arrays, and the profiler sees torch's
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            export(deep_adapter, tmp_path / OUTPUT_NAMES[to], to=to, quant="f32")
            _, numpy_peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    finally:
        tracemalloc.stop()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.nbytes())
    sizes = [size for _, size in events if abs(size) < 30e6]  # the mapping of the base's file is not memory
    assert 1e6 < max(accumulate(sizes)) + numpy_peak < 10e6
