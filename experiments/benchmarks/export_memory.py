"""The memory and time that exporting takes, compared with PEFT's merge. Linux only.

    python experiments/benchmarks/export_memory.py ADAPTER

Each method runs in a new process, and is measured after its imports. Memory-mapped files are not counted, since the
kernel evicts their pages under memory pressure.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM

from ctx_to_lora import Adapter
from ctx_to_lora.export import export
from ctx_to_lora.export.export_model import ExportModel

METHODS = {
    "export --to merged": lambda adapter, output_directory: export(adapter, output_directory, to="merged"),
    "export --to gguf": lambda adapter, output_directory: export(adapter, f"{output_directory}/model.gguf", to="gguf"),
    "PEFT's merge, float32": lambda adapter, output_directory: (
        AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
        .merge_and_unload()
        .save_pretrained(output_directory)
    ),
}


def read_memory_mb() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure_export(method: str, adapter: str) -> None:
    source = ExportModel.from_adapter(Adapter.from_pretrained(adapter), None)
    largest = max(weight.mapped.numel() for weight in source.weights.values()) * 4 / 1e6
    with tempfile.TemporaryDirectory() as output_directory:
        work = threading.Thread(target=METHODS[method], args=(adapter, output_directory))
        before = peak = read_memory_mb()
        start = time.perf_counter()
        work.start()
        while work.is_alive():
            peak = max(peak, read_memory_mb())
            work.join(0.002)
        seconds = time.perf_counter() - start
        size = sum(file.stat().st_size for file in Path(output_directory).iterdir()) / 1e6
    print(
        f"{method:22} +{peak - before:4.0f} MB {seconds:4.1f} s; wrote {size:.0f} MB; largest tensor {largest:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", help="a PEFT adapter directory")
    for method in METHODS:
        process = multiprocessing.get_context("spawn").Process(
            target=measure_export, args=(method, parser.parse_args().adapter)
        )
        process.start()
        process.join()
