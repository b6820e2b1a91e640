"""Small random models that generate whole words and then stop, and documents made of those words."""

import json
import random
import re

import pyarrow.parquet as pq
import torch

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.model.config import ModelConfig
from tests.tiny_models import load_stock_model, save_gemma, save_llama
from tests.tiny_tokenizers import TEXT

WORDS = sorted(set(re.findall(r"(?<= )[a-z]{4,}(?= )", TEXT)))


def save_tiny_model(directory, family, ending=None):
    """With `ending`, such as "?", the model often generates that text."""
    {"gemma": save_gemma, "llama": save_llama}[family](directory, tie_word_embeddings=False)
    chat = ChatFormat.from_pretrained(directory)
    model = load_stock_model(directory)
    scale = torch.zeros(len(model.lm_head.weight), 1)
    scale[[int(ids[0]) for ids in chat.encoder.encode([f" {word}" for word in WORDS]) if len(ids) == 1]] = 2
    scale[chat.stop_ids[0]] = {"gemma": 2, "llama": 5}[family]
    if ending:
        scale[chat.encoder.encode([ending]).values.tolist()] = 8
    model.lm_head.weight.data *= scale
    model.save_pretrained(directory)
    return ModelConfig(str(directory), "cpu", "float32")


def write_documents(path, count, questions=3):
    """JSON Lines, with questions and no answers."""
    rng = random.Random(0)

    def generate_sentence(mark):
        return " ".join(rng.sample(WORDS, rng.randint(6, 12))).capitalize() + mark

    rows = [
        {"context": " ".join(map(generate_sentence, "...")), "prompts": list(map(generate_sentence, "?" * questions))}
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(output_directory, split="train"):
    return [
        row for path in sorted((output_directory / split).glob("*.parquet")) for row in pq.read_table(path).to_pylist()
    ]


def read_shard_bytes(output_directory):
    return {
        str(path.relative_to(output_directory)): path.read_bytes()
        for path in sorted(output_directory.glob("*/*.parquet"))
    }
