from itertools import groupby

import numpy as np
import pytest

from ctx_to_lora.data import IGNORE, PackingConfig
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.errors import CtxToLoraError
from tests.data.samples import prepare_corpus, read_back, write_rows

SYSTEM = {"role": "system", "content": "Be brief."}
MESSAGES = [SYSTEM, *build_messages("Who?", "the board"), *build_messages("Sort these.\n\nb a", "a b")]
NAMES = {"system": "system", "user": "human", "assistant": "gpt"}
LAYOUTS = {
    "OpenAI": {"messages": MESSAGES},
    "parts": {"Messages": [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]},
    "ShareGPT": {"conversations": [{"from": NAMES[m["role"]], "value": m["content"]} for m in MESSAGES]},
    "Alpaca": {
        "system": "Be brief.",
        "history": [["Who?", "the board"]],
        "instruction": "Sort these.",
        "input": "b a",
        "output": "a b",
    },
}


def prepare_chats(tmp_path, chat, rows, name="chats.jsonl", **options):
    return prepare_corpus(write_rows(tmp_path / name, rows), chat, need_ctx_ids=False, **options)


@pytest.mark.parametrize("name", ["chats.json", "chats.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_chat_with_loss_on_each_answer(chat, tmp_path, layout, name):
    corpus = prepare_chats(tmp_path, chat, [LAYOUTS[layout]], name)
    (pack,) = corpus.packs(PackingConfig())
    assert np.array_equal(pack.input_ids, chat.encode_chats([MESSAGES]).ids[0])
    assert chat.detokenize(pack.labels[pack.labels != IGNORE]) == " the board<|im_end|> a b<|im_end|>"
    assert list(corpus.read_documents()[0].qas[0].messages) == MESSAGES


def test_prompts_with_no_context_and_turns_of_no_weight(chat, tmp_path):
    without_loss = [MESSAGES[1], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]
    corpus = prepare_chats(tmp_path, chat, [{"prompt": "When?", "completion": 1987}, {"messages": without_loss}])
    assert {answer for _, _, answer in read_back(corpus, chat)} == {"1987", "a b"}


def test_a_chat_may_open_with_a_greeting(chat, tmp_path):
    corpus = prepare_chats(tmp_path, chat, [{"messages": [{"role": "assistant", "content": "Hello"}, *MESSAGES[1:]]}])
    assert [answer for _, _, answer in read_back(corpus, chat)] == ["Hello the board a b"]


def test_a_chat_about_a_document(chat, tmp_path):
    rows = [{"context": "the river", "messages": MESSAGES}, {"context": "the sea", "question": "Who?", "answer": "we"}]
    found = read_back(prepare_corpus(write_rows(tmp_path / "qa.jsonl", rows), chat, add_ctx_to_chat=True), chat)
    assert [(context, answer) for context, _, answer in found] == [("the river", "the board a b"), ("the sea", "we")]
    assert "user\nthe river\n\nWho?" in found[0][1]


def test_unusable_chats_are_counted(gemma_chat, tmp_path):
    user, answer = build_messages("Who?", "we")
    rows = [
        [user, answer, user],
        [user],
        [user, {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}],
        [{"role": "user", "content": [{"type": "image_url"}]}, answer],
        [user, user, answer],
    ]
    corpus = prepare_chats(tmp_path, gemma_chat, [{"messages": row} for row in rows])
    assert len(corpus) == 1
    assert corpus.packs(PackingConfig()).skipped == {
        "no answer": 1,
        "chat with tool calls": 1,
        "chat with more than text": 1,
        "refused by the chat template (Roles must alternate)": 1,
    }
    with pytest.raises(CtxToLoraError, match="line 1: A message has the role 'narrator'"):
        prepare_chats(tmp_path, gemma_chat, [{"messages": [{"role": "narrator", "content": "x"}]}])


def test_chats_with_one_system_prompt_are_one_group_of_a_pack(chat, tmp_path):
    rows = [{"system": f"rule {row % 3}", "instruction": f"q{row}", "output": "a"} for row in range(60)]
    for pack in prepare_chats(tmp_path, chat, rows).packs(PackingConfig(500, 1)):
        rules = [chat.decode(ids).split("user")[0] for ids in np.split(pack.input_ids, pack.cu_seqlens[1:-1])]
        assert len(list(groupby(rules))) == len(set(rules))
        assert pack.qa_document.tolist() == [list(dict.fromkeys(rules)).index(rule) for rule in rules]


def test_held_out_chats_leave_no_copy(chat, tmp_path, small_batches):
    corpus = prepare_chats(
        tmp_path, chat, [{"instruction": f"q{row % 10}", "output": f"a{row % 10}"} for row in range(20)]
    )
    rest, held_out = (read_back(part, chat) for part in corpus.split(3))
    assert (len(rest), len(held_out)) == (14, 6) and not set(rest) & set(held_out)
    assert {document.qas[0].answers[0] for document in corpus.hold_out(3)[1]} == {answer for _, _, answer in held_out}


def test_the_sample_chats(chat):
    assert len(prepare_corpus("bundled/chats.jsonl", chat, need_ctx_ids=False)) == 8
