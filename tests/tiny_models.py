"""Small random models. Their weights are large and their window short, so that a dropped soft cap or window shows."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ctx_to_lora import ContextModel
from ctx_to_lora.data import ChatFormat, DataConfig, PackingConfig, prepare
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import MemoryConfig
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.objective import HypernetObjective
from tests.tiny_tokenizers import TEXT, save_chatml_tokenizer, save_gemma_tokenizer

SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.25,
}
GEMMA = {
    "query_pre_attn_scalar": 16,
    "attn_logit_softcapping": 5.0,
    "final_logit_softcapping": 8.0,
    "sliding_window": 8,
}
CHATML_TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
FAMILY_SETTINGS = {
    "gemma2": GEMMA,
    "gemma3_text": {
        "query_pre_attn_scalar": 24,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "llama": CHATML_TOKEN_IDS,
    "mistral": CHATML_TOKEN_IDS | {"sliding_window": 8},
    "qwen2": CHATML_TOKEN_IDS | QWEN_WINDOW,
    "qwen3": CHATML_TOKEN_IDS | QWEN_WINDOW,
}
MICRO = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 2}
SEARCHING = MemoryConfig(rank=16, layers=[1, 3], search_layers=[1, 2], separate=True, mixer_width=32, gain=0.5)


def build_random_model(config, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
        if ".post_" in name and config.model_type.startswith("gemma"):
            weight.data += 2  # or the embedding outweighs the layers, and the model only repeats its last token
    return model.eval()


def save_model(directory, model_type, seed=0, text=TEXT, **changes):
    save_tokenizer = save_gemma_tokenizer if model_type.startswith("gemma") else save_chatml_tokenizer
    save_tokenizer(directory, text)
    config = AutoConfig.for_model(model_type, **SHAPE | FAMILY_SETTINGS[model_type] | changes)
    build_random_model(config, seed).save_pretrained(directory)
    return directory


def save_gemma(directory, seed=0, text=TEXT, **changes):
    return save_model(directory, "gemma2", seed, text, **changes)


def save_llama(directory, seed=0, text=TEXT, **changes):
    return save_model(directory, "llama", seed, text, **changes)


def load_stock_model(directory, **changes):
    return AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager", dtype=torch.float32, **changes)


def load_base(directory):
    return Base.load(ModelConfig(str(directory), "cpu", "float32"))


def write_documents(path, documents):
    rows = (
        {"context": each.context, "qas": [{"question": qa.question, "answers": qa.answers} for qa in each.qas]}
        for each in documents
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def build_fact_packs(chat, documents=8, budget=512, **options):
    data = DataConfig(train="generated/fact_sheets", train_split=f"train[:{documents}]", **options)
    return prepare(data, chat).packs(PackingConfig(budget, budget))


def build_context_model(directory, config=None):
    """Calibrated, and with every trainable weight perturbed from its initial value."""
    chat = ChatFormat.from_pretrained(directory)
    torch.manual_seed(0)
    hypernet = checkpoint.build(
        config or MemoryConfig(rank=16, layers=[1, 3], mixer_width=32, gain=1.0), load_base(directory)
    )
    HypernetObjective(hypernet, TrainConfig(cache_gb=0)).start(build_fact_packs(chat))
    for weight in hypernet.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return ContextModel(hypernet.eval(), chat)
