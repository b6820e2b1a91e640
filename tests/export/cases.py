"""Helpers for the export tests: random adapters, and the expected outputs of an export."""

import shutil

import gguf
import httpx
import pytest
import torch
from safetensors.torch import load_file

from ctx_to_lora import Adapter
from ctx_to_lora.export.llama_server import run_llama_server
from ctx_to_lora.model.base import BaseIdentity
from tests.tiny_models import load_stock_model

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-server") and shutil.which("llama-quantize")), reason="llama.cpp is not on the PATH"
)
CLIENT = httpx.Client(trust_env=False, timeout=60, headers={"Connection": "close"})
IDS = torch.randint(300, 600, (1, 24), generator=torch.Generator().manual_seed(0))  # three of Gemma's windows


def build_random_adapter(directory, size=0.3, ranks=(1, 5, 8), only="_proj", seed=0):
    """Of mixed ranks. Each module's change is `size` times its weight, in norm."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, weight in load_stock_model(directory).named_parameters():
        if name.endswith(f"{only}.weight"):
            rank = ranks[len(weights) % len(ranks)]
            a = torch.randn(rank, weight.shape[1], generator=generator)
            b = torch.randn(len(weight), rank, generator=generator)
            weights[name.removesuffix(".weight")] = (a, b * size * weight.detach().norm() / (b @ a).norm())
    return Adapter(weights, BaseIdentity(str(directory)))


@torch.no_grad()
def compute_reference_logits(directory, adapter=None):
    """The stock model, with each LoRA added to its module's output."""
    model = load_stock_model(directory)
    for name, (a, b) in adapter.weights.items() if adapter else ():
        model.get_submodule(name).register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T)
    return model(IDS).logits[0]


def read_tensors(path):
    """Each tensor's type and values, from a merged directory or a GGUF file."""
    if path.is_dir():
        return {name: (tensor.dtype, tensor.float()) for name, tensor in load_file(path / "model.safetensors").items()}
    return {
        tensor.name: (tensor.tensor_type.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        for tensor in gguf.GGUFReader(path).tensors
    }


def serve_model(model, **options):
    """With attention in float32, so that only the file can be at fault."""
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    return run_llama_server(model, *exact, "--threads", "1", "--parallel", "1", "--ctx-size", "256", **options)


def post_json(url, path, **body):
    return CLIENT.post(url + path, json=body).raise_for_status().json()


def log_probability_gap(url, logits):
    """The largest difference over the 50 likeliest tokens, after prompts of several lengths."""
    gaps = []
    for length in (2, 9, IDS.shape[1]):
        # The bias only steers what is sampled away from half a character, for which no probabilities come back.
        forced_token = {"logit_bias": [["a", 1000]], "temperature": 0}
        reply = post_json(url, "/completion", prompt=IDS[0, :length].tolist(), n_predict=1, n_probs=50, **forced_token)
        expected = logits[length - 1].log_softmax(-1)
        gaps += [
            abs(top["logprob"] - expected[top["id"]]) for top in reply["completion_probabilities"][0]["top_logprobs"]
        ]
    return max(gaps)
