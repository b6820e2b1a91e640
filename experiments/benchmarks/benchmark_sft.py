"""`sft` against TRL's SFTTrainer, with the same LoRA, tokens, steps and schedule. Needs `pip install trl`.

    python experiments/benchmarks/benchmark_sft.py chats.json [--steps 3] [--tokens 1024] [--held-out 8]

TRL's settings are chosen first, by timing one step with each change.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import peft
import torch
from datasets import Dataset
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

from ctx_to_lora.cli.main import keep_freed_memory
from ctx_to_lora.data import ChatFormat, DataConfig, Pack, PackingConfig, prepare
from ctx_to_lora.model.base import PROJECTIONS, Base
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.train.config import LoraConfig, TrainConfig
from ctx_to_lora.train.loop import fit
from ctx_to_lora.train.sft import SftObjective

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = LoraConfig()
MAX_CHATS = 1000  # how many are read from the file
TRAIN = TrainConfig(lr=2e-4, schedule="cosine", warmup_steps=0, betas=(0.9, 0.999))


class Clock(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.started


def build_rows(packs: Sequence[Pack]) -> list[dict[str, list[int]]]:
    """Return exactly the ids and labels that `sft` trains on, in random order."""
    rows = [
        {"input_ids": ids.tolist(), "labels": labels.tolist()}
        for pack in packs
        for ids, labels in zip(
            *(np.split(x, pack.cu_seqlens[1:-1]) for x in (pack.input_ids, pack.labels)), strict=True
        )
    ]
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


def run_trl(rows: list[dict], step_rows: int, chat: ChatFormat, settings: dict[str, Any]) -> tuple[float, Any]:
    """Return the training time in seconds, and the LoRA's weights. Each step is split into `parts` batches."""
    options = dict(settings)
    clock = Clock()
    attention = options.pop("attention")
    dtype = options.pop("dtype")
    parts = options.pop("parts")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype), attn_implementation=attention)
    with tempfile.TemporaryDirectory() as directory:
        config = SFTConfig(
            directory,
            per_device_train_batch_size=max(1, round(step_rows / parts)),
            gradient_accumulation_steps=parts,
            num_train_epochs=1,
            learning_rate=TRAIN.lr,
            lr_scheduler_type="cosine",
            bf16=dtype == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            max_length=None,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        lora = peft.LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
        data = Dataset.from_list(rows)
        trainer = SFTTrainer(model, config, None, data, None, chat.tokenizer, peft_config=lora, callbacks=[clock])
        trainer.train()
    return clock.seconds, [weight.detach() for weight in trainer.model.parameters() if weight.requires_grad]


def tune_trl(rows: list[dict], step_rows: int, chat: ChatFormat, dtype: str) -> dict[str, Any]:
    """Search greedily, one setting at a time, for the fastest. `padding_free` packs each batch into one row."""
    best = {"attention": "sdpa", "dtype": dtype, "parts": 1, "train_sampling_strategy": "group_by_length"}
    changes = [{"attention": "eager"}, {"parts": 2}, {"parts": 4}, {"padding_free": True}]
    if dtype != "float32":
        changes.append({"dtype": "float32"})
    run_trl(rows[:2], 2, chat, best)
    best_seconds = run_trl(rows[:step_rows], step_rows, chat, best)[0]
    for change in changes:
        seconds = run_trl(rows[:step_rows], step_rows, chat, best | change)[0]
        print(f"TRL with {change}: {seconds:.1f} s a step, against {best_seconds:.1f}", flush=True)
        if seconds < best_seconds:
            best = best | change
            best_seconds = seconds
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats")
    parser.add_argument("--steps", type=int, default=3, help="how many optimizer steps to time")
    parser.add_argument("--tokens", type=int, default=1024, help="the tokens in a step")
    parser.add_argument("--held-out", type=int, default=8, help="how many chats to compute the held-out loss on")
    parser.add_argument("--trl", type=json.loads, help="TRL's settings as JSON, in place of the search")
    arguments = parser.parse_args()
    keep_freed_memory()
    constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that it builds
    chat = ChatFormat.from_pretrained(MODEL, answer_space=False)
    data = DataConfig(arguments.chats, f"train[:{MAX_CHATS}]", answer_space=False)
    corpus, held_out = prepare(data, chat, need_ctx_ids=False).split(arguments.held_out)
    packing = PackingConfig(arguments.tokens)
    packs = corpus.packs(packing)[: arguments.steps]
    held = held_out.packs(packing)
    rows = build_rows(packs)
    step_rows = round(len(rows) / len(packs))

    torch.manual_seed(0)
    objective = SftObjective(Base.load(ModelConfig(MODEL)), LORA, TRAIN)
    settings = arguments.trl or tune_trl(rows, step_rows, chat, str(objective.base.dtype).removeprefix("torch."))
    print(
        f"{len(rows)} chats in {len(packs)} steps; the base's held-out loss is {objective.compute_mean_loss(held):.3f}"
    )
    library = fit(objective, lambda *_: packs)["seconds"]
    print(f"sft: {len(rows) / library:.2f} samples/s, held-out loss {objective.compute_mean_loss(held):.3f}")
    reference, weights = run_trl(rows, step_rows, chat, settings)
    for ours_weight, weight in zip(objective.weights, weights, strict=True):  # both are scored by the same code
        ours_weight.data.copy_(weight)
    print(
        f"TRL: {len(rows) / reference:.2f} samples/s, "
        f"held-out loss {objective.compute_mean_loss(held):.3f}, with {settings}"
    )
    print(f"sft is {reference / library:.2f}x TRL")


if __name__ == "__main__":
    main()
