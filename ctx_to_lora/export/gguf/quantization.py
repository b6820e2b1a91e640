"""Encoding tensors in GGUF's data types, and decoding them."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ctx_to_lora.export.weights import split_blocks

_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def get_bits_per_value(tensor_type: Type) -> float:
    """Return the average number of bits per value, including block scales."""
    values, size = gguf.GGML_QUANT_SIZES[tensor_type]
    return 8 * size / values


def encode_tensor(tensor: Tensor, tensor_type: Type) -> np.ndarray:
    """Return `tensor` encoded as `tensor_type`: one row of bytes per row of values."""
    data = np.empty(gguf.quant_shape_to_byte_shape(torch.atleast_2d(tensor).shape, tensor_type), np.uint8)
    row = 0
    for block in split_blocks(tensor):
        values = block.float().contiguous()
        encoded = _quantize_q8_0(values) if tensor_type == Type.Q8_0 else gguf.quantize(values.numpy(), tensor_type)
        data[row : row + len(block)] = encoded.view(np.uint8)
        row += len(block)
    return data


def decode_tensor(data: np.ndarray, tensor_type: Type) -> Tensor:
    return torch.from_numpy(np.require(gguf.dequantize(data, tensor_type), requirements="W"))


def _quantize_q8_0(rows: Tensor) -> np.ndarray:
    """A faster, multithreaded `gguf.quantize` with identical output. This is most of a default export's work."""
    groups = rows.view(len(rows), -1, 32)
    scale = groups.abs().amax(-1, keepdim=True) / 127
    steps = groups * scale.reciprocal().nan_to_num_(posinf=0)
    steps += torch.tensor(_UNDER_HALF).copysign(steps)  # the cast truncates, and C rounds halves away from zero
    return torch.cat([scale.half().view(torch.int8), steps.to(torch.int8)], -1).flatten(1).numpy()
