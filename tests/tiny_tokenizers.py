"""Small mocks of real tokenizers, built offline. Each has at most 1,024 tokens."""

import json
import string

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer

TEXT = """
user model assistant system You are a helpful AI assistant. What is the name of the project? Who leads the team?
Where is the office, and when was it opened? Which city, which year, which colour, how many people?
The project is led by a small team in the north of the city. Its budget was approved in March by the board.
The access code for the main office is kept with the manager, and the supplier delivers on Monday and Friday.
A document holds facts. A question asks for one of them, and the answer repeats it word for word.
The river runs through green fields and under an old stone bridge before it reaches the harbour and the sea.
People say that the museum has the largest collection of maps, clocks and paintings in the whole country.
"""

# Like the stock templates, these have no generation tags.
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + ['user', 'model'][loop.index0 % 2] + '\n' + m.content | trim + '<end_of_turn>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
CHATML_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are helpful<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LLAMA2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content | trim + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}"
)


def _train_bpe(pre_tokenizer, reserved, alphabet, text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=reserved, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(text.splitlines(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def _train_sentencepiece(reserved, text):
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    alphabet = list(string.ascii_letters + string.digits + string.punctuation)
    return _train_bpe(pre_tokenizers.Metaspace(prepend_scheme="never"), reserved + byte_tokens, alphabet, text)


def save_gemma_tokenizer(directory, text=TEXT):
    """Byte-fallback BPE with runs of newlines as added tokens. pad 0, eos 1, bos 2, turns 5 and 6."""
    turns = ["<start_of_turn>", "<end_of_turn>"]
    newlines = ["\n", "\n\n", "\n\n\n"]
    reserved = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *turns, *newlines]
    tokenizer = GemmaTokenizer(**_train_sentencepiece(reserved, text), extra_special_tokens=turns, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in newlines])
    return _save_tokenizer(tokenizer, GEMMA_TEMPLATE, directory)


def save_chatml_tokenizer(directory, text=TEXT):
    """Byte-level BPE. As in SmolLM2, <|im_start|> (1) is bos, and <|im_end|> (2) is both eos and pad."""
    reserved = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained = _train_bpe(byte_level, reserved, byte_level.alphabet(), text)
    tokenizer = GPT2Tokenizer(**trained, bos_token="<|im_start|>", eos_token="<|im_end|>", pad_token="<|im_end|>")
    return _save_tokenizer(tokenizer, CHATML_TEMPLATE, directory)


def save_llama2_tokenizer(directory, text=TEXT):
    """No control token separates a question from its answer, and a space is prepended to a string's first word."""
    tokenizer = LlamaTokenizer(**_train_sentencepiece(["<unk>", "<s>", "</s>"], text))
    return _save_tokenizer(tokenizer, LLAMA2_TEMPLATE, directory)


def _save_tokenizer(tokenizer, template, directory):
    tokenizer.chat_template = template
    tokenizer.save_pretrained(directory)
    return tokenizer
