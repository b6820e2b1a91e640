"""Which attention backend is selected, with a mock GPU and a mock flash-attn."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ctx_to_lora import CtxToLoraError
from ctx_to_lora.model import flex_attention
from ctx_to_lora.model.attention import KernelSpec, PortableAttention
from ctx_to_lora.model.attention_backends import list_backends, measure_backend_error, select_backend
from ctx_to_lora.model.flash_attention import FlashAttention2, FlashAttention3, FlashAttention4
from ctx_to_lora.model.flex_attention import FlexAttention, choose_kernel_options
from ctx_to_lora.model.layout import Layout
from tests.model.mock_flash_attn import install_flash_attn, run_version_2_or_3
from tests.tiny_models import load_base

CUDA = torch.device("cuda")
GEMMA_SPEC = KernelSpec(torch.device("cpu"), torch.bfloat16, 2, 1, 256, scale=1 / 16, softcap=50.0, has_window=True)
CONSUMER_SHARED_MEMORY_BYTES = 101_376


@pytest.mark.parametrize(
    ("versions", "compute_capability", "expected"),
    [
        ([], 9, []),
        ([2], 8, [FlashAttention2]),
        ([3], 9, [FlashAttention3]),
        ([4], 10, [FlashAttention4]),
        ([2, 3, 4], 9, [FlashAttention4, FlashAttention3, FlashAttention2]),
        ([2, 3], 12, [FlashAttention2]),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="a real flash-attn may be installed")
def test_the_candidates_are_the_installed_versions(versions, compute_capability, expected, monkeypatch, tmp_path):
    install_flash_attn(monkeypatch, tmp_path, versions)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (compute_capability, 0))
    assert list_backends("auto", CUDA, torch.bfloat16) == [*expected, FlexAttention, PortableAttention]
    assert list_backends("auto", CUDA, torch.float32) == [PortableAttention]
    if expected:
        assert list_backends("flash", CUDA, torch.bfloat16) == expected
    else:
        with pytest.raises(CtxToLoraError, match="a flash-attn for this GPU"):
            list_backends("flash", CUDA, torch.bfloat16)


def ignore_softcap_in_backward(*tensors, **arguments):
    """As flash-attn did before 2.6.2."""
    uncapped = run_version_2_or_3(*tensors, **arguments | {"softcap": 0.0})
    return run_version_2_or_3(*tensors, **arguments).detach() + (uncapped - uncapped.detach())


def widen_window(*tensors, window_size=(-1, -1), **arguments):
    return run_version_2_or_3(*tensors, window_size=(window_size[0] + (window_size[0] > 0), 0), **arguments)


def return_nan(*tensors, **arguments):
    return run_version_2_or_3(*tensors, **arguments) * torch.nan


@pytest.fixture
def set_version_3(monkeypatch, tmp_path):
    install_flash_attn(monkeypatch, tmp_path, versions=[2, 3])
    return lambda function: setattr(sys.modules["flash_attn_interface"], "flash_attn_varlen_func", function)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (ignore_softcap_in_backward, "differs from portable attention"),
        (widen_window, "differs from portable attention"),
        (return_nan, "differs from portable attention"),
        (Mock(side_effect=RuntimeError("out of shared memory\nDetails")), "RuntimeError: out of shared memory"),
    ],
)
def test_a_faulty_kernel_is_skipped_with_a_warning_or_refused(set_version_3, kernel, message, caplog):
    set_version_3(kernel)
    backends = [FlashAttention3, FlashAttention2, PortableAttention]
    assert select_backend(backends, GEMMA_SPEC, backward=True) is FlashAttention2
    [warning] = caplog.messages
    assert warning.startswith("FlashAttention3") and warning.endswith("Falling back to FlashAttention2.")
    assert message in warning
    with pytest.raises(CtxToLoraError, match=f"{message}.* Use model.attention=auto"):
        select_backend([FlashAttention3], GEMMA_SPEC, backward=True)


@pytest.mark.parametrize("spec", [GEMMA_SPEC, replace(GEMMA_SPEC, head_dim=64, scale=1 / 8, softcap=None)])
def test_a_correct_kernel_passes_and_the_random_state_is_unchanged(set_version_3, spec):
    random_state = torch.get_rng_state()
    assert 0 < measure_backend_error(FlashAttention3, spec, backward=True) < 0.01
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_base_checks_gradients_only_for_training_and_only_once(gemma, set_version_3, caplog):
    set_version_3(ignore_softcap_in_backward)
    base = load_base(gemma)
    base.attention = [FlashAttention3, PortableAttention]
    layout = Layout.from_groups([[np.arange(5)]])
    with torch.no_grad():
        assert type(base.prepare_inputs(layout)[1]) is FlashAttention3
    assert [type(base.prepare_inputs(layout)[1]) for _ in range(2)] == [PortableAttention] * 2
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("head_bytes", "shared_memory_bytes", "tile_size"),
    [
        (512, CONSUMER_SHARED_MEMORY_BYTES, 32),  # Gemma-2 in bfloat16, where tiles of 64 need 114,688 bytes
        (320, CONSUMER_SHARED_MEMORY_BYTES, 32),  # the kernel pads a head to a power of two
        (256, CONSUMER_SHARED_MEMORY_BYTES, 64),
        (1024, CONSUMER_SHARED_MEMORY_BYTES, 16),
        (512, 65_536, 16),
        (512, 166_912, None),  # A100
        (512, 232_448, None),  # H100
    ],
)
def test_flex_tiles_fit_the_shared_memory(head_bytes, shared_memory_bytes, tile_size):
    options = choose_kernel_options(head_bytes, shared_memory_bytes)
    assert [size for name, size in options.items() if "BLOCK" in name] == ([tile_size] * 6 if tile_size else [])


def test_the_flex_kernel_receives_the_options_of_its_device(monkeypatch):
    properties = SimpleNamespace(shared_memory_per_block_optin=CONSUMER_SHARED_MEMORY_BYTES)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(flex_attention, "flex_attention", lambda *_, **arguments: arguments["kernel_options"])
    kernel = flex_attention._create_kernel.__wrapped__(1 / 16, 50.0, 512, CUDA)
    assert kernel(None, None, None, None) == choose_kernel_options(512, CONSUMER_SHARED_MEMORY_BYTES)
