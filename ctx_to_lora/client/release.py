"""The release pipeline: quantize an adapter's base and test the files on llama-server, in timed stages."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ctx_to_lora import hub
from ctx_to_lora.client.profile import Profile, Sweep, Workload, measure_level
from ctx_to_lora.client.score import ModelUnderTest, Scoring, score_endpoint
from ctx_to_lora.data import Document
from ctx_to_lora.export import export
from ctx_to_lora.export.llama_server import find_program, run_llama_server
from ctx_to_lora.files import write_json, write_text
from ctx_to_lora.formatting import format_table
from ctx_to_lora.openai_client import Endpoint

FORMAT_VERSION = 1
BASE = "base.gguf"
ADAPTER = "adapter.gguf"
PLOT = "profile.png"
RESULT = "result.json"
REPORT = "report.md"
STAGES = ("quantize", "upload", "start", "stress", "profile", "score", "tear down")
DEFAULT_QUANT = "q4_k_m"
CLIENT_TOKENS = 2048  # llama-server's context length per client


def _build_strength_body(scale: float) -> dict[str, Any]:
    """Select the adapter by scale, as the base has no model name. The prompt cache must not be shared across scales."""
    return {"lora": [{"id": 0, "scale": scale}], "cache_prompt": False}


@dataclass
class Stage:
    status: str = "skipped"  # or "passed", or "failed"
    seconds: float = 0.0
    note: str = ""


@dataclass
class Release:
    stages: dict[str, Stage] = field(default_factory=lambda: {name: Stage() for name in STAGES})
    profile: Profile | None = None
    scoring: Scoring | None = None

    @contextmanager
    def run_stage(self, name: str) -> Iterator[Stage]:
        stage = self.stages[name]
        start = time.perf_counter()
        print(f"{name}...", file=sys.stderr)
        try:
            yield stage
            stage.status = "passed"
        except BaseException as error:
            stage.status = "failed"
            stage.note = str(error) or type(error).__name__
            raise
        finally:
            stage.seconds = time.perf_counter() - start
            print(f"{name}: {stage.status} in {stage.seconds:.1f} s", file=sys.stderr)

    def __str__(self) -> str:
        rows = [[name, stage.status, f"{stage.seconds:.1f}"] for name, stage in self.stages.items()]
        notes = "\n".join(f"- {name}: {stage.note}" for name, stage in self.stages.items() if stage.note)
        parts = [format_table(["Stage", "Status", "Seconds"], rows), notes, self.profile, self.scoring]
        return "\n\n".join(str(part) for part in parts if part)

    def save(self, output_directory: Path) -> None:
        result = {
            "format_version": FORMAT_VERSION,
            "passed": all(stage.status != "failed" for stage in self.stages.values()),
            "stages": {name: asdict(stage) for name, stage in self.stages.items()},
            "profile": self.profile and self.profile.to_json(),
            "score": self.scoring and self.scoring.summary,
        }
        write_json(output_directory / RESULT, result)
        report = f"# Release\n\n{self}\n"
        if self.profile and self.profile.levels:
            self.profile.plot(output_directory / PLOT)
            report += f"\n![Throughput and latency by concurrency]({PLOT})\n"
        write_text(output_directory / REPORT, report)


def release_adapter(
    adapter: str | Path,
    out: Path,
    *,
    quant: str = DEFAULT_QUANT,
    base: str | None = None,
    repo_id: str | None = None,
    documents: Sequence[Document] = (),
    sweep: Sweep | None = None,
) -> Release:
    """Run all stages. On any failure, the server is stopped and the report is written before the error is raised.

    Only the base is quantized, so rounding does not affect the adapter, and one server answers with and without it.

    Args:
        adapter: A PEFT adapter directory, a run of `sft`, or a Hub id.
        out: An empty output directory.
        quant: The quantization type of the base model.
        base: The path of the adapter's base model, if it has moved.
        repo_id: A private Hub repository to upload both files to. None skips the upload.
        documents: QA data to score with and without the adapter. If it is empty, scoring is skipped.
        sweep: The settings of the stress check and the profile.
    """
    sweep = sweep or Sweep()
    find_program("llama-server")
    release = Release()
    exit_stack = ExitStack()
    try:
        with release.run_stage("quantize") as stage:
            exports = [
                export(adapter, out / BASE, to="gguf-base", quant=quant, base=base),
                export(adapter, out / ADAPTER, to="gguf-adapter", base=base),
            ]
            stage.note = ", ".join(
                f"{Path(m.path).name} ({m.precision}, {m.size_bytes / 1e6:,.1f} MB)" for m in exports
            )
        if repo_id:
            with release.run_stage("upload") as stage:
                for name in (ADAPTER, BASE):  # the first writes the model card
                    stage.note = hub.push_artifact(out / name, repo_id)
        with release.run_stage("start"):
            slots = max(sweep.concurrency)
            flags = ["--parallel", str(slots), "--ctx-size", str(slots * CLIENT_TOKENS)]
            url = exit_stack.enter_context(run_llama_server(out / BASE, *flags, lora=out / ADAPTER))
            endpoint = exit_stack.enter_context(Endpoint(url, key_variable=None, retries=0))
            body = {**_build_strength_body(1), "temperature": 0, "ignore_eos": True}
            workload = Workload([endpoint.model], max_tokens=sweep.max_tokens, body=body)
        with release.run_stage("stress"):
            stress = measure_level(endpoint, workload, 1, sweep.stress_requests)
            release.profile = profile = Profile(stress, [], sweep.latency_limit_seconds)
            profile.require_no_errors()
        with release.run_stage("profile"):
            profile.levels.extend(measure_level(endpoint, workload, n, sweep.requests) for n in sweep.concurrency)
            profile.require_no_errors()
        if documents:
            with release.run_stage("score"):
                strengths = {"adapter": 1, "no adapter": 0}
                candidates = [
                    ModelUnderTest(name, endpoint.model, body=_build_strength_body(s)) for name, s in strengths.items()
                ]
                release.scoring = score_endpoint(endpoint, documents, candidates, concurrency=slots)
                release.scoring.require_no_errors()
        else:
            release.stages["score"].note = "No QA data was given, so the answers' quality is unknown."
    finally:
        try:
            with release.run_stage("tear down"):
                exit_stack.close()
        finally:
            release.save(out)
    return release
