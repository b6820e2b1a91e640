"""Writing a model or an adapter as a GGUF file, one tensor at a time."""

import subprocess
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ctx_to_lora import hub
from ctx_to_lora.errors import require
from ctx_to_lora.export.export_model import ExportModel
from ctx_to_lora.export.formats import K_QUANTS
from ctx_to_lora.export.gguf.architecture import Architecture
from ctx_to_lora.export.gguf.modelfile import is_generated, render_modelfile
from ctx_to_lora.export.gguf.quantization import decode_tensor, encode_tensor, get_bits_per_value
from ctx_to_lora.export.gguf.vocabulary import describe_vocabulary
from ctx_to_lora.export.llama_server import find_program, get_last_lines
from ctx_to_lora.export.weights import (
    PRECISIONS,
    Rounding,
    Weight,
    compute_total_error,
    require_error_within_limit,
    show_progress,
)
from ctx_to_lora.files import write_text

HIGHER_PRECISIONS = (Type.Q8_0, Type.F16, Type.F32)  # the precisions that an adapted tensor can be raised to


def write_model(source: ExportModel, output_path: Path, quant: str, max_error: float) -> list[Rounding]:
    """Write a GGUF model and its Modelfile. Return the rounding of each adapted tensor."""
    architecture = Architecture(source)
    weights = architecture.map_weights()
    writer = _create_writer(output_path, architecture, gguf.GGUFType.MODEL)
    architecture.describe(writer)
    describe_vocabulary(writer, source.chat, source.config.vocab_size)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    modelfile = render_modelfile(source.chat, output_path.name)

    k_quantized = _run_k_quantization(architecture, weights, quant, output_path) if quant in K_QUANTS else {}
    types = {
        name: k_quantized[name].tensor_type if k_quantized else _choose_tensor_type(name, w, quant)
        for name, w in weights.items()
    }
    if source.needs_float32:
        types |= {name: Type.F32 for name, weight in weights.items() if weight.is_adapted}

    def encode_weight(name: str, kind: Type) -> np.ndarray:
        return (
            k_quantized[name].data
            if k_quantized and k_quantized[name].tensor_type == kind
            else encode_tensor(weights[name].merge_lora(), kind)
        )

    roundings = []
    for name in show_progress([name for name, weight in weights.items() if weight.is_adapted], "Measuring"):
        for kind in [
            types[name],
            *(higher for higher in HIGHER_PRECISIONS if get_bits_per_value(higher) > get_bits_per_value(types[name])),
        ]:
            rounding = weights[name].measure_rounding(kind.name.lower(), decode_tensor(encode_weight(name, kind), kind))
            if compute_total_error([rounding]) <= max_error:
                break
        types[name] = kind
        roundings.append(rounding)
    require_error_within_limit(roundings, max_error, "Keep the adapter apart: export gguf-adapter and gguf-base.")

    _write_tensors(writer, weights, types, encode_weight)
    write_text(hub.get_modelfile_path(output_path), modelfile)
    return roundings


def write_adapter(source: ExportModel, output_path: Path) -> list[Rounding]:
    """The matrices stay in float32, so nothing is rounded."""
    architecture = Architecture(source)
    adapted = {name: weight for name, weight in architecture.map_weights().items() if weight.lora}
    factors = {
        f"{name}.lora_{side}": Weight(factor)
        for name, weight in adapted.items()
        for side, factor in zip("ab", weight.get_factors(), strict=True)
    }
    writer = _create_writer(output_path, architecture, gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # zero means a scale of one at every rank
    _write_exactly(writer, factors)
    return [Rounding("f32", 0.0, 0.0)] * len(adapted)


def find_exported_files(path: Path) -> list[Path]:
    """`path` and its Modelfile, if an export wrote them.

    An export's `general.name` is its file's name. llama.cpp's converters also write a size label, and we do not.
    """
    try:
        fields = gguf.GGUFReader(path).fields
        is_ours = fields[gguf.Keys.General.NAME].contents() == path.stem and gguf.Keys.General.SIZE_LABEL not in fields
    except (OSError, ValueError, LookupError):
        return []
    if not is_ours:
        return []
    modelfile = hub.get_modelfile_path(path)
    has_modelfile = (
        gguf.Keys.Adapter.TYPE not in fields and modelfile.is_file() and is_generated(modelfile.read_bytes())
    )
    return [path, modelfile] if has_modelfile else [path]


def _create_writer(path: Path, architecture: Architecture, kind: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_type(kind)
    writer.add_name(path.stem)
    if hub.is_hub_id(base := architecture.source.identity.name):
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, base)
    return writer


def _choose_tensor_type(name: str, weight: Weight, quant: str) -> Type:
    kind = Type[quant.upper()]
    if weight.mapped.ndim == 1:
        return Type.F32
    if weight.mapped.shape[1] % gguf.GGML_QUANT_SIZES[kind][0]:
        return Type.F16
    # The head loses the most accuracy at four bits, so llama-quantize also keeps it at a higher precision.
    return Type.Q8_0 if kind == Type.Q4_0 and not name.startswith("blk.") else kind


def _write_tensors(
    writer: gguf.GGUFWriter,
    weights: Mapping[str, Weight],
    types: Mapping[str, Type],
    encode_weight: Callable[[str, Type], np.ndarray],
) -> None:
    for name, weight in weights.items():
        shape = gguf.quant_shape_to_byte_shape(weight.mapped.shape, types[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), types[name])
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in show_progress(weights, "Writing"):
            writer.write_tensor_data(encode_weight(name, types[name]))


def _write_exactly(writer: gguf.GGUFWriter, weights: Mapping[str, Weight]) -> None:
    types = {name: _choose_tensor_type(name, weight, PRECISIONS[weight.dtype]) for name, weight in weights.items()}
    _write_tensors(writer, weights, types, lambda name, kind: encode_tensor(weights[name].merge_lora(), kind))


def _run_k_quantization(
    architecture: Architecture, weights: Mapping[str, Weight], quant: str, temporary_path: Path
) -> dict[str, gguf.ReaderTensor]:
    """Return the tensors that llama-quantize produces, memory-mapped from a temporary file next to `temporary_path`.

    Only llama.cpp can write K-quants. Using its tensors instead of its file lets their rounding error be measured.
    """
    exact = temporary_path.with_suffix(".exact")
    quantized = temporary_path.with_suffix(".quantized")
    writer = _create_writer(exact, architecture, gguf.GGUFType.MODEL)
    architecture.describe(writer)
    _write_exactly(writer, weights)
    process = subprocess.run(
        [find_program("llama-quantize"), exact, quantized, quant], capture_output=True, check=False
    )
    require(process.returncode == 0, f"llama-quantize failed. Its log ends:\n{get_last_lines(process.stderr)}")
    exact.unlink()
    tensors = gguf.GGUFReader(quantized).tensors
    quantized.unlink()  # the mapping keeps its data
    return {tensor.name: tensor for tensor in tensors}
