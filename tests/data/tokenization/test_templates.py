"""Templates that render a turn differently once it is answered: training still sees the generation prompt."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from ctx_to_lora.data import IGNORE, ChatFormat, PackingConfig
from ctx_to_lora.data.tokenization.template import build_messages
from tests.data.samples import prepare_corpus, write_rows

# Each has the behaviour of its model's template, in ChatML's tokens.
TEMPLATES = {
    # Only the last answer has a <think> block, which is empty if there is no reasoning.
    "qwen3": """{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}\
{% set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}\
{% if loop.last %}{{ '<think>\n' + (m.reasoning_content or inline).strip('\n') + '\n</think>\n\n' }}{% endif %}\
{{ m.content.split('</think>')[-1].lstrip('\n') }}{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}\
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    # No answer has a <think> block, and the generation prompt opens one.
    "r1": """{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}\
{{ m.content.split('</think>')[-1].lstrip('\n') + '<|im_end|>\n' }}{% endfor %}\
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}""",
    # The system prompt is rendered only while the last message is the user's.
    "mistral": """{% for m in messages %}{% if m.role == 'user' %}{{ '<|im_start|> ' }}\
{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}\
{{ m.content + '<|endoftext|>' }}{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + '<|im_end|>' }}\
{% endif %}{% endfor %}""",
}
SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = build_messages("Who?", "the board")
INLINE = build_messages("When?", "<think>\nIn spring.\n</think>\n\nMarch")
FIELD = [INLINE[0], {"role": "assistant", "content": "March", "reasoning_content": "In spring."}]
EMPTY_BLOCK = "<think>\n\n</think>\n\n"
CASES = [
    ("qwen3", PLAIN, [EMPTY_BLOCK + "the board"]),
    ("qwen3", INLINE, [INLINE[1]["content"]]),
    ("qwen3", FIELD, [INLINE[1]["content"]]),
    ("qwen3", [*PLAIN, *INLINE], ["the board", INLINE[1]["content"]]),
    ("qwen3", [*INLINE, *PLAIN], [INLINE[1]["content"], EMPTY_BLOCK + "the board"]),
    ("qwen3", [*FIELD, *FIELD], [INLINE[1]["content"]] * 2),
    ("r1", [*INLINE, *PLAIN], ["In spring.\n</think>\n\nMarch", "\n</think>\n\nthe board"]),
    ("mistral", [SYSTEM, *PLAIN], [" the board"]),
    ("mistral", [SYSTEM, *PLAIN, *build_messages("When?", "March")], [" the board", " March"]),
]


@pytest.fixture(scope="module")
def load_format(tokenizers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reasoning")
    tokenizer = AutoTokenizer.from_pretrained(tokenizers["chatml"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(directory)

    def load_chat_format(name, answer_space=False):
        (directory / f"{name}.jinja").write_text(TEMPLATES[name])
        return ChatFormat.from_pretrained(directory, answer_space=answer_space, template=directory / f"{name}.jinja")

    return load_chat_format


@pytest.mark.parametrize(("template", "messages", "expected_answers"), CASES)
def test_each_answer_carries_loss_after_its_generation_prompt(
    load_format, tmp_path, template, messages, expected_answers
):
    chat = load_format(template)
    corpus = prepare_corpus(write_rows(tmp_path / "chats.jsonl", [{"messages": messages}]), chat, need_ctx_ids=False)
    (pack,) = corpus.packs(PackingConfig())
    answers = {}  # by the ids before them
    for start, stop in np.flatnonzero(np.diff(pack.labels != IGNORE, append=False)).reshape(-1, 2) + 1:
        prompt = pack.input_ids[start - pack.position_ids[start] : start]
        answers[tuple(prompt.tolist())] = chat.detokenize(pack.input_ids[start:stop])

    histories = [messages[:index] for index, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = chat.tokenizer.apply_chat_template(histories, add_generation_prompt=True)["input_ids"]
    assert chat.encode_prompts(histories) == prompts
    assert answers == {tuple(ids): f"{text}<|im_end|>" for ids, text in zip(prompts, expected_answers, strict=True)}


@pytest.mark.parametrize("answer_space", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("answer", ["the board", INLINE[1]["content"]])
def test_bulk_encoding_equals_rendering_each_qa(load_format, template, answer_space, answer):
    chat = load_format(template, answer_space)
    answers = ["March"] * 20
    answers[1] = answer
    bulk = chat.encode_qas(["Who?"] * 20, answers)
    rendered = chat.encode_chats([build_messages("Who?", text) for text in answers])
    assert np.array_equal(bulk.ids.values, rendered.ids.values) and np.array_equal(bulk.loss, rendered.loss)
