"""`export` and its argument checks, which run before any weight is read."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_to_lora import hub
from ctx_to_lora.errors import require, require_choice
from ctx_to_lora.export.formats import DEFAULT_QUANT, FORMS, K_QUANTS, MAX_ERROR
from ctx_to_lora.export.llama_server import find_program
from ctx_to_lora.outputs import Output, find_unchanged_files, read_marker

if TYPE_CHECKING:
    from ctx_to_lora.export.export_model import ExportModel
    from ctx_to_lora.model.adapter import Adapter

_MERGED_FILES = (hub.MODEL_WEIGHTS, hub.CHAT_TEMPLATE, *hub.MODEL_COMPANIONS)


@dataclass(frozen=True)
class Exported:
    """A summary of a finished export.

    Args:
        path: The output file or directory.
        size_bytes: The size of the weights file.
        precision: The precision of the export, such as "q8_0".
        adapted: The number of adapted tensors stored at each precision.
        error: The rounding error, as a fraction of the norm of the adapter's update.
    """

    path: str
    size_bytes: int
    precision: str
    adapted: dict[str, int]
    error: float

    def __str__(self) -> str:
        wrote = f"Wrote {self.path} ({self.size_bytes / 1e6:,.1f} MB, {self.precision})."
        tensors = ", ".join(f"{count} at {precision}" for precision, count in self.adapted.items())
        return (
            f"{wrote} Adapted tensors: {tensors}. Rounding changed {self.error:.2%} of the adapter."
            if tensors
            else wrote
        )


def export(
    adapter: "Adapter | str | Path",
    out: str | Path,
    *,
    to: str,
    quant: str | None = None,
    base: str | Path | None = None,
    max_error: float = MAX_ERROR,
    overwrite: bool = False,
) -> Exported:
    """Export an adapter as a merged model or a GGUF file.

    Args:
        adapter: An `Adapter`, a PEFT adapter directory, a run of `sft`, or a Hub id.
        out: The output directory for "merged"; otherwise a path that ends in .gguf.
        to: "merged" (a transformers model), "gguf" (a merged GGUF model), "gguf-adapter" (the adapter alone, for
            llama.cpp's --lora) or "gguf-base" (the base model for that adapter).
        quant: The precision. The default is "q8_0" for a GGUF model. For "merged", it is the base model's dtype if that
            preserves the adapter, or else float32.
        base: The path or Hub id of the adapter's base model, if it has moved.
        max_error: The maximum rounding error, as a fraction of the norm of the adapter's update. In a GGUF model,
            adapted tensors that exceed it get a higher precision than `quant`. An export that still exceeds it raises
            an error.
        overwrite: Whether to replace an earlier export at `out`.
    """
    quant = _validate_precision(to, quant)
    output = _find_output(Path(out).expanduser(), to)
    output.validate(overwrite=overwrite, inputs=[base, adapter if isinstance(adapter, str | Path) else None])
    require(max_error >= 0, f"max_error is {max_error}; it must be zero or more.")
    source = _open_source(adapter, base, to)
    return _write_export(source.drop_adapter() if to == "gguf-base" else source, output, to, quant, max_error)


def export_base(
    base: str | Path, output_path: str | Path, *, quant: str | None = None, overwrite: bool = False
) -> Exported:
    """Export a model as a GGUF file, without an adapter.

    Args:
        base: The model's directory or Hub id.
        output_path: A path that ends in .gguf.
        quant: The precision. The default is "q8_0".
        overwrite: Whether to replace an earlier export at `output_path`.
    """
    quant = _validate_precision("gguf-base", quant)
    output = _find_output(Path(output_path).expanduser(), "gguf-base")
    output.validate(overwrite=overwrite)
    from ctx_to_lora.export.export_model import ExportModel

    return _write_export(ExportModel.open(base), output, "gguf-base", quant, MAX_ERROR)


def _open_source(adapter: "Adapter | str | Path", base: str | Path | None, to: str) -> "ExportModel":
    from ctx_to_lora.export.export_model import ExportModel
    from ctx_to_lora.export.peft_merge import merge_with_peft
    from ctx_to_lora.model.adapter import Adapter, NotPlainLoraError, read_base_identity, read_chat_template

    try:
        return ExportModel.from_adapter(
            adapter if isinstance(adapter, Adapter) else Adapter.from_pretrained(adapter), base
        )
    except NotPlainLoraError as error:
        if to not in ("merged", "gguf"):
            raise
        directory = error.directory
    without_weights = Adapter({}, read_base_identity(directory), read_chat_template(directory))
    return merge_with_peft(ExportModel.from_adapter(without_weights, base), directory)


def _validate_precision(to: str, quant: str | None) -> str | None:
    quant = quant and quant.lower()
    require_choice("The form", to, FORMS)
    if quant is not None:
        require_choice(f"The precision for {to}", quant, FORMS[to])
    if quant in K_QUANTS:
        find_program("llama-quantize")
    return quant


def _find_output(path: Path, to: str) -> Output:
    if to == "merged":
        provenance = read_marker(path / hub.PROVENANCE)
        if "base" not in provenance or "chat_template" in provenance:  # only an adapter's provenance has this key
            return Output.from_directory(path, "a merged model", ["*"])
        # Release 0.1.0 stored no checksums.
        owned = find_unchanged_files(path, provenance["files"]) if "files" in provenance else _MERGED_FILES
        return Output.from_directory(path, "a merged model", hub.MODEL.patterns, [hub.PROVENANCE, *owned])
    require(
        path.suffix == ".gguf" and not path.is_dir(), f"{path} is not a valid name for a GGUF file. Try model.gguf."
    )
    from ctx_to_lora.export.gguf.writer import find_exported_files

    paths = [path] if to == "gguf-adapter" else [path, hub.get_modelfile_path(path)]
    return Output.from_files(paths, "a GGUF export", find_exported_files(path))


def _write_export(source: "ExportModel", output: Output, to: str, quant: str | None, max_error: float) -> Exported:
    from ctx_to_lora.export import merged
    from ctx_to_lora.export.gguf import writer
    from ctx_to_lora.export.weights import compute_total_error

    output_path = output.path
    output.validate(overwrite=True, inputs=[source.directory])
    with output.stage() as directory:
        if to == "merged":
            precision, roundings = merged.write_merged_model(source, directory, quant, max_error)
        elif to == "gguf-adapter":
            precision = "f32"
            roundings = writer.write_adapter(source, directory / output_path.name)
        else:
            precision = quant or DEFAULT_QUANT
            roundings = writer.write_model(source, directory / output_path.name, precision, max_error)
    size = (output_path / hub.MODEL_WEIGHTS if to == "merged" else output_path).stat().st_size
    adapted = Counter(rounding.precision for rounding in roundings)
    return Exported(str(output_path), size, precision, dict(adapted.most_common()), compute_total_error(roundings))
