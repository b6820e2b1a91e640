"""Short names for common evaluation datasets on the Hub."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

from ctx_to_lora.assets import get_cache_root
from ctx_to_lora.data.config import DatasetSpec
from ctx_to_lora.errors import CtxToLoraError, require_choice
from ctx_to_lora.files import write_atomically

HUB_SETS = {"squad": "rajpurkar/squad", "drop": "ucinlp/drop", "ropes": "allenai/ropes"}
LONGBENCH = "zai-org/LongBench"
LONGBENCH_QA = ("narrativeqa", "qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique")
LONGBENCH_QA_E = ("qasper_e", "multifieldqa_en_e", "hotpotqa_e", "2wikimqa_e")  # LongBench-E: uniform in length


def resolve_dataset(spec: DatasetSpec, root: str) -> DatasetSpec:
    """Expand a short name in `spec.source`. A local file or directory of the same name takes precedence."""
    if any((Path(directory).expanduser() / spec.source).exists() for directory in (".", root)):
        return spec
    if spec.source.partition(":")[0] == "longbench":
        path = _extract_longbench_task(spec.source.partition(":")[2])
        return replace(spec, source=str(path), columns={"question": "input", **spec.columns})
    return replace(spec, source=HUB_SETS.get(spec.source, spec.source))


def _extract_longbench_task(task: str) -> Path:
    """Extract `task`'s JSON Lines file from LongBench's archive. The repository's loading script is never run."""
    from huggingface_hub import hf_hub_download

    require_choice("The task in longbench:TASK", task, LONGBENCH_QA + LONGBENCH_QA_E)
    path = get_cache_root() / "longbench" / f"{task}.jsonl"
    if not path.exists():
        try:
            archive = zipfile.ZipFile(hf_hub_download(LONGBENCH, "data.zip", repo_type="dataset"))
        except Exception as error:  # the HTTP client's exceptions share no base class with the Hub's
            raise CtxToLoraError(f"Cannot download {LONGBENCH} from the Hub: {str(error).splitlines()[0]}") from error
        with (
            archive,
            archive.open(f"data/{task}.jsonl") as rows,
            write_atomically(path) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            shutil.copyfileobj(rows, file)
    return path
