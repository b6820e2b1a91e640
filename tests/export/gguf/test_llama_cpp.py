"""Our files in a real llama-server."""

import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from urllib.parse import urlsplit

import psutil
import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoConfig, LlamaConfig, PreTrainedTokenizerFast

from ctx_to_lora import Adapter, CtxToLoraError
from ctx_to_lora.assets import bundled
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.export import export, export_base
from ctx_to_lora.export.gguf.vocabulary import SPLITTERS
from ctx_to_lora.export.llama_server import run_llama_server
from tests.export.cases import (
    build_random_adapter,
    compute_reference_logits,
    log_probability_gap,
    needs_llama_cpp,
    post_json,
    serve_model,
)
from tests.tiny_models import SHAPE, build_random_model, save_llama, save_model
from tests.tiny_tokenizers import TEXT, save_chatml_tokenizer, save_llama2_tokenizer

pytestmark = needs_llama_cpp
TOLERANCE = 0.02  # llama.cpp looks GELU up in a float16 table
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "Who leads the team?"},
    {"role": "assistant", "content": "The manager."},
    {"role": "user", "content": "Since 1999?"},
]


def generate_texts(count=100):
    parts = [*TEXT.split(), *[" "] * 60, "  ", "\n", "\n\n", "\t", "1", "2024", "3.14", "'s", "'LL", "é", "漢字", "🙂"]
    choose = random.Random(0)
    return [TEXT, *("".join(choose.choices(parts, k=12)) for _ in range(count))]


def tokenize_text(url, text, **options):
    return post_json(url, "/tokenize", content=text, **options)["tokens"]


def fetch_prompt_ids(url, messages):
    """Return the prompt that the server builds from a chat request."""
    return tokenize_text(url, post_json(url, "/apply-template", messages=messages)["prompt"], add_special=True)


def test_merged_and_separate_files_give_our_log_probabilities(base_directory, tmp_path):
    adapter = build_random_adapter(base_directory)
    expected = compute_reference_logits(base_directory, adapter)
    for form in ("gguf", "gguf-base", "gguf-adapter"):
        export(adapter, tmp_path / f"{form}.gguf", to=form, quant="f32")
    with serve_model(tmp_path / "gguf.gguf") as url:
        assert log_probability_gap(url, expected) < TOLERANCE
    with serve_model(tmp_path / "gguf-base.gguf", lora=tmp_path / "gguf-adapter.gguf") as url:
        assert log_probability_gap(url, expected) < TOLERANCE
    with serve_model(tmp_path / "gguf-base.gguf") as url:
        assert log_probability_gap(url, compute_reference_logits(base_directory)) < TOLERANCE
        assert log_probability_gap(url, expected) > 1


def test_a_saved_float16_adapter_with_ranks_from_1_to_512(llama, tmp_path):
    adapter = build_random_adapter(llama, ranks=(1, 512, 16))
    adapter.save_pretrained(tmp_path / "adapter", dtype="float16")
    for form in ("gguf-base", "gguf-adapter"):
        export(tmp_path / "adapter", tmp_path / f"{form}.gguf", to=form, quant="f32")
    expected = compute_reference_logits(llama, Adapter.from_pretrained(tmp_path / "adapter"))
    with serve_model(tmp_path / "gguf-base.gguf", lora=tmp_path / "gguf-adapter.gguf") as url:
        assert log_probability_gap(url, expected) < TOLERANCE


GEMMA_3_LAYERS = {"num_hidden_layers": 7, "layer_types": None}  # the default has one full layer in six
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"query_pre_attn_scalar": 40, "head_dim": 32}),
        ("gemma3_text", GEMMA_3_LAYERS),
        ("gemma3_text", GEMMA_3_LAYERS | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_other_shapes_of_base(kind, changes, tmp_path):
    directory = tmp_path / "base"
    if kind.startswith("gemma"):
        save_model(directory, kind, **changes)
    else:
        save_chatml_tokenizer(directory)
        model = build_random_model(AutoConfig.for_model(kind, **SHAPE | {"num_hidden_layers": 2} | changes))
        for name, bias in model.named_parameters():
            if name.endswith("bias"):
                bias.data.normal_()
        model.save_pretrained(directory, max_shard_size="200KB")
    adapter = build_random_adapter(directory)
    export(adapter, tmp_path / "model.gguf", to="gguf", quant="f32")
    with serve_model(tmp_path / "model.gguf") as url:
        assert log_probability_gap(url, compute_reference_logits(directory, adapter)) < TOLERANCE


@pytest.mark.parametrize("quant", ["f16", "bf16", "q8_0", "q4_0"])
def test_every_precision_loads_and_holds_the_adapter(quant, tmp_path):
    directory = save_llama(tmp_path / "base", initializer_range=0.05)
    adapter = build_random_adapter(directory, size=1.0)
    export(adapter, tmp_path / "model.gguf", to="gguf", quant=quant)
    with serve_model(tmp_path / "model.gguf") as url:
        assert (
            log_probability_gap(url, compute_reference_logits(directory, adapter))
            < log_probability_gap(url, compute_reference_logits(directory)) / 3
        )


def test_text_and_chats_are_tokenized_as_ours(base_directory, tmp_path):
    chat = ChatFormat.from_pretrained(base_directory)
    export_base(base_directory, tmp_path / "base.gguf")
    with serve_model(tmp_path / "base.gguf") as url:
        for text in generate_texts():
            ids = tokenize_text(url, text, add_special=True)
            assert ids == chat.tokenizer(text)["input_ids"], text
            assert post_json(url, "/detokenize", tokens=ids)["content"] == chat.detokenize(ids)
        assert fetch_prompt_ids(url, CHAT) == chat.encode_prompts([CHAT])[0]
        for stop in chat.stop_ids:
            reply = post_json(url, "/completion", prompt=[300], n_predict=4, temperature=0, logit_bias=[[stop, 1000]])
            assert (reply["stop_type"], reply["content"]) == ("eos", "")


@pytest.mark.parametrize("splitter", ["smollm", "llama-bpe", "qwen2", "sentencepiece"])
def test_other_tokenizers(splitter, tmp_path):
    text = TEXT + "In 2024 2024 20245 it'LL be  12345  67 3.14.\n" * 9
    directory = save_llama(tmp_path / "base", text=text)
    if splitter == "sentencepiece":
        save_llama2_tokenizer(directory, text)
    else:
        (pattern, *_) = {name: steps for steps, name in SPLITTERS.items()}[splitter]
        stock = save_chatml_tokenizer(directory, text)
        backend = Tokenizer.from_str(stock.backend_tokenizer.to_str())
        first = (
            pre_tokenizers.Digits(True) if splitter == "smollm" else pre_tokenizers.Split(Regex(pattern), "isolated")
        )
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitter == "smollm")
        backend.pre_tokenizer = pre_tokenizers.Sequence([first, byte_level])
        options = {"eos_token": stock.eos_token, "chat_template": stock.chat_template}
        PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(directory)
    chat = ChatFormat.from_pretrained(directory)
    chats = [CHAT, *([{"role": "user", "content": f"Q: {text}?"}] for text in generate_texts(30))]
    export_base(directory, tmp_path / "base.gguf")
    with serve_model(tmp_path / "base.gguf") as url:
        assert [fetch_prompt_ids(url, messages) for messages in chats] == chat.encode_prompts(chats)


def test_smollm2_is_tokenized_as_the_original(tmp_path):
    chat = ChatFormat.from_pretrained(SMOLLM2)
    chat.tokenizer.save_pretrained(tmp_path / "base")
    shape = SHAPE | {"vocab_size": chat.vocab_size, "num_hidden_layers": 1, "tie_word_embeddings": True}
    build_random_model(LlamaConfig(**shape)).save_pretrained(tmp_path / "base")
    export_base(tmp_path / "base", tmp_path / "base.gguf")
    with serve_model(tmp_path / "base.gguf") as url:
        for text in generate_texts():
            assert tokenize_text(url, text, add_special=True) == chat.tokenizer(text)["input_ids"], text
        assert fetch_prompt_ids(url, CHAT) == chat.encode_prompts([CHAT])[0]


def test_the_adapters_own_template_is_served_with_one_bos(gemma, tmp_path):
    template = bundled("chat_templates") / "google" / "gemma-2-2b-it.jinja"
    chat = ChatFormat.from_pretrained(gemma, template=template)
    plain = build_random_adapter(gemma)
    export(replace(plain, chat_template=chat.template.source), tmp_path / "model.gguf", to="gguf")
    messages = [{"role": "system", "content": "Be brief."}, *CHAT]
    with serve_model(tmp_path / "model.gguf") as url:
        ids = fetch_prompt_ids(url, messages)
        reply = post_json(url, "/v1/chat/completions", messages=messages, max_tokens=1, logit_bias=[["a", 1000]])
    assert ids == chat.encode_prompts([messages])[0]
    assert ids.count(chat.tokenizer.bos_token_id) == 1
    assert reply["usage"]["prompt_tokens"] == len(ids)


@pytest.fixture(scope="module")
def gguf_file(llama, tmp_path_factory):
    return export_base(llama, tmp_path_factory.mktemp("gguf") / "base.gguf").path


def list_servers(parent=None):
    return [child for child in psutil.Process(parent).children() if child.name() == "llama-server"]


def test_the_server_is_on_loopback_and_stops_when_the_block_fails(gguf_file):
    with pytest.raises(KeyError), serve_model(gguf_file) as url:
        (server,) = list_servers()
        assert {c.laddr for c in server.net_connections() if c.status == "LISTEN"} == {
            ("127.0.0.1", urlsplit(url).port)
        }
        raise KeyError
    assert not list_servers()


def test_a_server_that_exits_or_times_out_is_an_error(gguf_file, tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")
    with pytest.raises(CtxToLoraError, match=r"(?s)exited with.*failed to load"), serve_model(tmp_path / "bad.gguf"):
        pass
    with pytest.raises(CtxToLoraError, match="not ready in 0 s"), run_llama_server(gguf_file, timeout_seconds=0):
        pass
    assert not list_servers()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_the_server_stops_when_its_parent_is_killed(gguf_file):
    code = "import sys; from ctx_to_lora.export.llama_server import run_llama_server\n"
    code += "with run_llama_server(sys.argv[1]): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, gguf_file], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        (server,) = list_servers(parent.pid)
        parent.send_signal(signal.SIGKILL)
    for _ in range(200):
        if not server.is_running() or server.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    server.kill()
    pytest.fail("llama-server outlived its parent")
