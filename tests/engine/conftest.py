import pytest
import torch

from ctx_to_lora import Adapter
from ctx_to_lora.model.base import Base, module_name
from ctx_to_lora.model.config import ModelConfig
from tests.tiny_models import load_stock_model

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def base(base_directory, device):
    return Base.load(ModelConfig(str(base_directory), device, "float32"))


@pytest.fixture(scope="module")
def adapters(base):
    """None, and three of different ranks on different modules."""
    torch.manual_seed(0)

    def build_adapter(rank, *modules):
        shapes = {module_name(*module): base.linears[module_name(*module)].weight.shape for module in modules}
        weights = {name: (torch.randn(rank, i) / 4, torch.randn(o, rank) / 4) for name, (o, i) in shapes.items()}
        return Adapter(weights, base.identity)

    return [
        None,
        build_adapter(8, (1, "down_proj"), (3, "down_proj")),
        build_adapter(3, (1, "down_proj"), (0, "k_proj")),
        build_adapter(5, (2, "v_proj")),
    ]


@pytest.fixture(scope="module")
def stock(base_directory, adapters):
    """For each adapter, stock transformers with it merged in."""
    models = {adapter: load_stock_model(base_directory).requires_grad_(False) for adapter in adapters}
    for adapter in adapters[1:]:
        for name, (a, b) in adapter.weights.items():
            models[adapter].get_submodule(name).weight += b @ a
    return models
