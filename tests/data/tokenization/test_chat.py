import random

import numpy as np
import pytest

from ctx_to_lora.assets import bundled
from ctx_to_lora.data import ChatFormat, PackingConfig, read_documents
from ctx_to_lora.data.tokenization.template import build_messages
from ctx_to_lora.documents import read_document
from ctx_to_lora.errors import CtxToLoraError
from tests.data.samples import WORDS, generate_unusual_text, prepare_corpus, write_rows

SHIPPED = {"gemma": "google/gemma-2-2b-it.jinja", "chatml": "HuggingFaceTB/SmolLM2-135M-Instruct.jinja"}


def load_shipped_format(tokenizers, kind):
    template = bundled("chat_templates") / SHIPPED[kind]
    return ChatFormat.from_pretrained(tokenizers[kind], answer_space=False, template=template)


def decode_labelled_text(chat, sequences):
    return chat.detokenize(sequences.ids.values[sequences.loss])


def generate_chats(seed, turns):
    rng = random.Random(seed)
    return [
        [m for _ in range(turns) for m in build_messages(generate_unusual_text(rng), generate_unusual_text(rng))]
        for _ in range(150)
    ]


def encode_chats(chat, chats):
    if len(chats[0]) == 2:
        return chat.encode_qas(*zip(*([m["content"] for m in each] for each in chats), strict=True))
    return chat.encode_chats(chats)


@pytest.mark.parametrize("turns", [1, 3])
def test_ids_are_the_templates_up_to_the_last_end_of_turn(any_chat, turns):
    chats = generate_chats(0, turns)
    expected = any_chat.tokenizer.apply_chat_template(chats)["input_ids"]
    for actual, reference in zip(encode_chats(any_chat, chats).ids, expected, strict=True):
        assert actual.tolist() == reference[: len(actual)]
        assert actual[-1] == any_chat.stop_ids[0]
        assert not any_chat.detokenize(reference[len(actual) :]).strip()


@pytest.mark.parametrize("kind", SHIPPED)
@pytest.mark.parametrize("turns", [1, 3])
def test_masks_are_those_of_generation_tags(tokenizers, kind, turns):
    chat = load_shipped_format(tokenizers, kind)
    chats = generate_chats(1, turns)
    expected = chat.tokenizer.apply_chat_template(chats, return_assistant_tokens_mask=True)["assistant_masks"]
    actual = encode_chats(chat, chats)
    for mask, reference in zip(np.split(actual.loss, actual.ids.offsets[1:-1]), expected, strict=True):
        assert mask.tolist() == list(map(bool, reference[: len(mask)]))
        assert not any(reference[len(mask) :])


@pytest.mark.parametrize("kind", ["gemma", "chatml", "llama2"])
def test_answer_space_adds_one_space_and_bulk_equals_one_by_one(tokenizers, kind):
    chat = ChatFormat.from_pretrained(tokenizers[kind])
    chats = generate_chats(2, 1)
    bulk = encode_chats(chat, chats)
    plain = chat.encode_chats(chats)
    assert np.array_equal(bulk.ids.values, plain.ids.values)
    assert np.array_equal(bulk.loss, plain.loss)
    for answer in ("river", "  river", "\nriver"):
        sequence = chat.encode_qas(["Which?"], [answer])
        assert " river" in chat.detokenize(sequence.ids[0]) and "  river" not in chat.detokenize(sequence.ids[0])
        assert chat.decode(sequence.ids[0][sequence.loss]) == "river"


def test_the_shipped_gemma_template_is_the_stock_one_with_a_system_role(tokenizers):
    actual = load_shipped_format(tokenizers, "gemma")
    stock = ChatFormat.from_pretrained(tokenizers["gemma"], answer_space=False)
    chats = generate_chats(3, 2)
    assert np.array_equal(actual.encode_chats(chats).ids.values, stock.encode_chats(chats).ids.values)
    with_system = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    assert actual.encode_prompts([with_system]) == stock.encode_prompts(["Be brief.\n\nWho?"])


def test_one_bos_and_the_same_prompt_in_training_and_generation(gemma_chat):
    sequence = gemma_chat.encode_qas(["Who leads?"], ["the board"])
    ids = sequence.ids[0]
    assert ids.tolist().count(gemma_chat.template.bos_id) == 1
    assert ids[~sequence.loss].tolist() == gemma_chat.encode_prompts(["Who leads?"])[0]


def test_loss_is_on_answers_and_their_stop_alone_with_no_generation_tags_and_pad_as_eos(tokenizers):
    chat = ChatFormat.from_pretrained(tokenizers["chatml"], answer_space=False)
    assert "generation %}" not in chat.template.source and chat.tokenizer.pad_token_id == chat.tokenizer.eos_token_id
    messages = [
        *build_messages("Who?", "the board \n"),
        *build_messages("When?", "March"),
        {"role": "user", "content": "Why?"},
    ]
    assert decode_labelled_text(chat, chat.encode_chats([messages])) == "the board \n<|im_end|>March<|im_end|>"


@pytest.mark.parametrize("count", [1, 3000])  # one by one, and in bulk
def test_control_text_stays_text(any_chat, count):
    controls = [token["id"] for token in any_chat.template.controls.values()]
    text = "a " + " b ".join(any_chat.template.controls) + " c"
    plain, with_control_text = (any_chat.encode_qas([each] * count, [each] * count) for each in ("a", text))
    assert np.isin(with_control_text.ids.values, controls).sum() == np.isin(plain.ids.values, controls).sum()
    assert any_chat.decode(with_control_text.ids[0]).count(text) == 2
    for (chunk,) in any_chat.encode_documents([text] * count)[:1]:
        assert not np.isin(chunk[any_chat.header_length :], controls).any()


def test_long_documents_are_cut_at_sentences_and_lose_nothing(chat):
    rng = random.Random(0)
    text = " ".join(" ".join(w.strip(".?,") for w in rng.choices(WORDS, k=rng.randint(3, 8))) + "." for _ in range(80))
    (chunks,) = chat.encode_documents([text], 64)
    pieces = [chat.decode(chunk[chat.header_length :]) for chunk in chunks]
    assert len(chunks) > 5 and max(map(len, chunks)) <= 64
    assert " ".join(pieces) == text
    assert all(piece.endswith(".") for piece in pieces)


def test_a_file_a_string_and_a_row_with_the_same_text_have_the_same_chunks(chat, tmp_path):
    text = " " * 300 + " \r\n".join(" ".join(WORDS[index : index + 9]) for index in range(80)) + "\r\n"
    (tmp_path / "document.txt").write_bytes(text.encode())
    source = write_rows(tmp_path / "qa.jsonl", [{"context": text, "question": "Who?", "answer": "we"}])
    (pack,) = prepare_corpus(source, chat, ctx_model_max_len=64).packs(PackingConfig())
    texts = [text, read_document(tmp_path / "document.txt"), read_documents(source)[0].context]
    for chunks in chat.encode_documents(texts, 64):
        assert len(chunks) > 5 and np.array_equal(np.concatenate(chunks), pack.context_ids)


def test_a_document_with_no_boundary_is_still_cut(chat):
    (chunks,) = chat.encode_documents(["文" * 500], 40)
    assert max(map(len, chunks)) <= 40
    assert "".join(chat.decode(chunk[chat.header_length :]) for chunk in chunks) == "文" * 500


def test_the_vocabulary_fingerprint_ignores_the_template(tokenizers, chat, gemma_chat):
    other = load_shipped_format(tokenizers, "chatml")
    assert other.fingerprint != chat.fingerprint
    assert other.vocabulary_fingerprint == chat.vocabulary_fingerprint != gemma_chat.vocabulary_fingerprint


def test_tokenizer_options_are_used(tokenizers):
    chat = ChatFormat.from_pretrained(tokenizers["chatml"], tokenizer_kwargs={"eos_token": "<|endoftext|>"})
    assert chat.encode_texts(["river"]).ids[0][-1] == 0


def test_bad_models_are_refused(tokenizers, tmp_path, monkeypatch):
    import httpx
    from huggingface_hub.errors import GatedRepoError

    with pytest.raises(CtxToLoraError, match="remote code"):
        ChatFormat.from_pretrained(tokenizers["chatml"], tokenizer_kwargs={"trust_remote_code": True})
    with pytest.raises(CtxToLoraError, match="tokenizer"):
        ChatFormat.from_pretrained(tmp_path)
    with pytest.raises(CtxToLoraError, match="Cannot read the chat template"):
        ChatFormat.from_pretrained(tokenizers["chatml"], template=tmp_path / "none.jinja")
    gated = GatedRepoError("no", response=httpx.Response(403, request=httpx.Request("GET", "http://localhost")))
    for error, message in ((gated, "org/model is gated"), (OSError(), "org/model is not a directory")):

        def raise_error(*args, error=error, **options):
            raise error

        monkeypatch.setattr("huggingface_hub.snapshot_download", raise_error)
        with pytest.raises(CtxToLoraError, match=message):
            ChatFormat.from_pretrained("org/model")
