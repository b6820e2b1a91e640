"""`ContextModel`, the main API: it converts documents to adapters and generates answers with them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctx_to_lora import hub
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.hashing import hash_json
from ctx_to_lora.data.tokenization.doc_to_lora import DocToLoraFormat
from ctx_to_lora.data.tokenization.template import require_unicode
from ctx_to_lora.engine.runtime import Runtime
from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.engine.scheduler import generate_groups
from ctx_to_lora.engine.sequence import SequenceGroup, SequenceState
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.capacity import Capacity
from ctx_to_lora.hypernet.checkpoint import Checkpoint
from ctx_to_lora.hypernet.contract import Chunks, Hypernet, is_same_model
from ctx_to_lora.hypernet.memory.state import Memory
from ctx_to_lora.model.adapter import Adapter, extract_adapter
from ctx_to_lora.model.base import Base, hash_weights, resolve_device
from ctx_to_lora.model.batching import batch_chunks, group_prompts, pad_chunks
from ctx_to_lora.model.config import ModelConfig
from ctx_to_lora.model.shared_factors import SharedFactors
from ctx_to_lora.retrieval.cache import PassageCache
from ctx_to_lora.retrieval.index import DEFAULT_PASSAGE_TOKENS, PassageIndex, Selection, validate_passage_tokens

Messages = list[dict[str, str]]
Prompt = str | Messages


class ContextModel:
    """A frozen base model, its chat format, and a hypernetwork that generates adapters for it.

    Args:
        hypernet: The hypernetwork, which references the base model.
        chat: The format that tokenizes prompts.
        context_chat: The format that tokenizes documents. The default is `chat`, or that of a separate encoder.
    """

    def __init__(self, hypernet: Hypernet, chat: ChatFormat, context_chat: ChatFormat | None = None) -> None:

        self.hypernet = hypernet
        self.base = hypernet.base
        self.chat = chat
        self.capacity = Capacity()
        self._shared_factors: SharedFactors | None = None
        self.passage_cache = PassageCache(self.summarize_documents, self.build_adapter)
        separate = hypernet.encoder is not hypernet.base
        encoder_name = hypernet.encoder.identity.name if separate else chat.name
        self.context_chat = context_chat or (ChatFormat.from_pretrained(encoder_name) if separate else chat)
        require(
            is_same_model(self.context_chat.name, encoder_name),
            f"Documents would be tokenized for {self.context_chat.name}, but {encoder_name} reads them. Leave "
            "data.ctx_tokenizer unset, and choose the reader with hypernet.encoder.",
        )

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        subfolder: str | None = None,
        base: str | Path | None = None,
        encoder: str | Path | None = None,
        device: str = "auto",
        dtype: str | None = None,
    ) -> "ContextModel":
        """Load a checkpoint that this library or Doc-to-LoRA wrote.

        Args:
            source: A run directory, a checkpoint directory, a Hub id, or the name of the bundled checkpoint.
            subfolder: The subdirectory of `source` that contains the checkpoint.
            base: The path or Hub id of the base model, if it has moved.
            encoder: The path or Hub id of the checkpoint's separate encoder, if it has moved.
            device: A torch device, such as "cpu" or "cuda:1". "auto" selects a GPU if there is one.
            dtype: "float32", "bfloat16" or "auto" (the fastest). The default is float32 on the CPU and "auto" on a GPU.
        """
        if subfolder:
            source = f"{source}/{subfolder}" if isinstance(source, str) else source / subfolder
        stored = Checkpoint.open(source)
        name = str(base or stored.base.name)
        dtype = dtype or ("float32" if resolve_device(device).type == "cpu" else "auto")
        hypernet = stored.load(Base.load(ModelConfig(name, device, dtype)), encoder)
        model = cls(hypernet, *load_chat_formats(stored, name, hypernet.config.encoder or name))
        model.capacity = stored.capacity
        return model

    @cached_property
    def runtime(self) -> Runtime:
        """The generation engine's state between calls: the chat template's keys and values, and CUDA graphs."""
        prompts = [list(ids) for ids in self.chat.encode_prompts(["Who?", "1"])]
        return Runtime(self.base, commonprefix(prompts))  # noqa: RUF071 (not paths)

    @property
    def passage_tokens(self) -> int:
        """The token budget of the retrieved passages in one adapter. If it is set, `save_pretrained` records it."""
        return self.capacity.passage_tokens or DEFAULT_PASSAGE_TOKENS

    @passage_tokens.setter
    def passage_tokens(self, token_count: int) -> None:
        validate_passage_tokens(token_count)
        self.capacity = replace(self.capacity, passage_tokens=token_count)

    def save_pretrained(self, directory: str | Path, *, overwrite: bool = False, dtype: str = "float32") -> None:
        """Save the hypernetwork as a checkpoint, without the base model.

        Args:
            directory: The output directory.
            overwrite: Whether to replace an existing checkpoint in `directory`.
            dtype: "float32", or "float16" to store the large tensors in half the space. Rounding makes it another
                checkpoint, which refuses the `Memory` objects of this one.
        """
        documents = None if self.context_chat is self.chat else self.context_chat.settings
        checkpoint.save_checkpoint(
            self.hypernet,
            Path(directory),
            self.chat.settings,
            documents,
            overwrite=overwrite,
            capacity=self.capacity,
            dtype=dtype,
        )

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the hypernetwork with a model card, and return the repository's URL.

        Args:
            repo_id: The Hub repository, such as "owner/name".
            private: Whether the repository is private. An existing repository must already have this visibility.
            token: A Hub access token. The default is the one stored by `hf auth login`.
        """
        return hub.push_saved(self.save_pretrained, repo_id, private=private, token=token)

    @overload
    def internalize(self, text: str) -> Adapter: ...  # type: ignore[overload-overlap]
    @overload
    def internalize(self, text: Sequence[str]) -> list[Adapter]: ...
    @torch.no_grad()
    def internalize(self, text: str | Sequence[str]) -> Adapter | list[Adapter]:
        """Return the adapter of a document. A long document is encoded in chunks.

        Args:
            text: A document, or a list of documents to get a list with one adapter for each.
        """
        if isinstance(text, str):
            return self.internalize([text])[0]
        return [self.build_adapter(summaries) for summaries in self.summarize_documents(text)]

    @torch.no_grad()
    def internalize_by_chunk(self, text: str) -> Adapter:
        """Run `internalize` with one chunk per forward pass: slower overall, but with shorter steps and less memory.

        Args:
            text: The document.
        """
        summaries: list[Tensor] = []
        for chunk in self.split_chunks([text])[0]:
            summaries = self._append_summary(summaries, self._summarize_chunks([chunk]))
        return self.build_adapter(torch.cat(summaries))

    @overload
    def read(self, text: str) -> Memory: ...  # type: ignore[overload-overlap]
    @overload
    def read(self, text: Sequence[str]) -> list[Memory]: ...
    @torch.no_grad()
    def read(self, text: str | Sequence[str]) -> Memory | list[Memory]:
        """Encode a document as a `Memory`, which supports `+` and `-`. `solve` converts it to an adapter.

        Args:
            text: A document, or a list of documents to get a list with one memory for each.
        """
        if isinstance(text, str):
            return self.read([text])[0]
        weights_hash = self._hash_weights()

        def create_memory(summaries: Tensor, document: str) -> Memory:
            key = hash_json(document.strip())
            if self.hypernet.additive:
                return Memory(summaries.to("cpu", torch.float64).sum(0), Counter([key]), weights_hash)
            return Memory(torch.empty(0), Counter([key]), weights_hash, {key: summaries.cpu()})

        return list(map(create_memory, self.summarize_documents(text), text))

    @torch.no_grad()
    def solve(self, memory: Memory) -> Adapter:
        """Return the adapter of all the documents in a memory.

        Args:
            memory: A result of this model's `read`, or a sum or difference of such results.
        """
        memory.require_from(self._hash_weights())
        if self.hypernet.additive:
            return self.build_adapter(memory.sums.to(self.base.device, torch.float32)[None])
        require(memory.texts, "This memory holds no text. Add one with `read`.")
        summaries: list[Tensor] = []
        for key in memory.texts.elements():
            summaries = self._append_summary(summaries, memory.summaries[key].to(self.base.device))
        return self.build_adapter(torch.cat(summaries))

    def build_index(self, text: str, *, passage_tokens: int | None = None) -> PassageIndex:
        """Split a document into searchable passages. `generate` takes the result as `adapter`.

        Each prompt is then answered through an adapter made from the passages that best match it. No passage is read
        by the hypernetwork until a prompt selects it.

        Args:
            text: The document.
            passage_tokens: The token budget of the passages in one adapter; by default the checkpoint's. A document
                within the budget is one passage, and its adapter is that of `internalize`.
        """
        _validate_documents([text])
        budget = self.passage_tokens if passage_tokens is None else passage_tokens
        return PassageIndex(text, budget, self.count_tokens)

    def retrieve_adapter(self, index: PassageIndex, prompt: Prompt) -> Adapter:
        """Return the adapter that `generate(prompt, index)` uses.

        Args:
            index: The result of `build_index`.
            prompt: A question, or a list of chat messages.
        """
        return self.passage_cache.load_adapter(Selection(index, index.select_passages(prompt)))

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `text` under the document tokenizer, without any chunk header.

        Args:
            text: The text to tokenize.
        """
        return len(self.context_chat.encoder.encode([text]).values)

    def split_chunks(self, texts: Sequence[str]) -> list[list[np.ndarray]]:
        """Tokenize each document, and return the token ids of each of its chunks.

        Args:
            texts: The documents.
        """
        _validate_documents(texts)
        limit = min(self.hypernet.config.max_chunk_tokens, self.hypernet.encoder.config.max_position_embeddings)
        return self.context_chat.encode_documents(texts, limit)

    @torch.no_grad()
    def build_adapter(self, summaries: Tensor) -> Adapter:
        """Return the adapter for chunk summaries.

        Args:
            summaries: The summaries [k, ...] of one document, or those of several documents concatenated.
        """
        loras = self.hypernet([summaries])
        if self._shared_factors is None or not self._shared_factors.is_current(loras):
            self._shared_factors = SharedFactors(loras, self.hypernet.list_shared_factors())
        adapter = extract_adapter(loras, self.base.identity, self.chat.template.source, self._shared_factors)
        return replace(adapter, is_scalable=self.hypernet.is_scalable, strength_module=self.hypernet.strength_module)

    def _hash_weights(self) -> str:
        return hash_weights(sorted(self.hypernet.for_release()[1].items()))

    @torch.no_grad()
    def summarize_documents(self, texts: Sequence[str]) -> Iterator[Tensor]:
        """Yield each document's merged summaries [k, ...]. Only one batch of chunks is in memory at a time.

        Args:
            texts: The documents.
        """
        documents = self.split_chunks(texts)
        ids = [chunk for chunks in documents for chunk in chunks]

        def summarize_each_chunk() -> Iterator[Tensor]:
            with tqdm(total=sum(map(len, ids)), desc="Reading", unit="token", delay=3, leave=False) as progress:
                for batch in batch_chunks([len(chunk) for chunk in ids], self.base.device):
                    yield from self._summarize_chunks(ids[batch]).split(1)
                    progress.update(sum(map(len, ids[batch])))

        chunk_summaries = summarize_each_chunk()
        for chunks in documents:
            summaries: list[Tensor] = []
            for _ in chunks:
                summaries = self._append_summary(summaries, next(chunk_summaries))
            yield torch.cat(summaries)

    def _summarize_chunks(self, ids: Sequence[np.ndarray]) -> Tensor:
        hypernet = self.hypernet.eval()
        chunks = Chunks(ids, self.context_chat.header_length)
        return hypernet.summarize(hypernet.encode(pad_chunks(ids))[: sum(chunks.lengths)], chunks)

    def _append_summary(self, summaries: list[Tensor], summary: Tensor) -> list[Tensor]:
        """Merge only when the summary count has doubled, so time stays linear even if merging does not reduce it."""
        summaries.append(summary)
        return [self.hypernet.merge(torch.cat(summaries))] if len(summaries) > len(summaries[0]) else summaries

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        adapter: Adapter | PassageIndex | Sequence[Adapter | PassageIndex | None] | None = None,
        *,
        max_new_tokens: int = SamplingParams.max_new_tokens,
        temperature: float = SamplingParams.temperature,
        top_p: float = SamplingParams.top_p,
        top_k: int | None = SamplingParams.top_k,
        seed: int | None = None,
    ) -> Any:
        """Return the answer to a prompt as a string, or a list of answers for a list of prompts.

        Args:
            prompt: A question or a list of chat messages, or a list of such prompts.
            adapter: An `Adapter` or a `PassageIndex` for all prompts, or a list with one (or None) per prompt. None
                uses the base model alone.
            max_new_tokens: The maximum number of tokens in each answer.
            temperature: The sampling temperature. Zero selects greedy decoding.
            top_p: Sample from the most probable tokens whose probabilities sum to this value.
            top_k: Sample from this many most probable tokens. None sets no limit.
            seed: Prompt i is sampled with the seed `seed + i`. None uses a random seed.
        """
        single = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], dict))
        prompts: Any = [prompt] if single else list(prompt)
        adapters = list(adapter) if isinstance(adapter, list | tuple) else [adapter] * len(prompts)
        require(
            len(adapters) == len(prompts),
            f"There are {len(prompts)} prompts and {len(adapters)} adapters. Give one adapter, or one for each.",
        )
        sampling = SamplingParams(max_new_tokens, temperature, top_p, top_k)
        prompt_ids = self.chat.encode_prompts(prompts)
        sources = [
            Selection(source, source.select_passages(each)) if isinstance(source, PassageIndex) else source
            for source, each in zip(adapters, prompts, strict=True)
        ]
        answers = self.generate_ids(prompt_ids, sources, sampling, seed)
        texts = [self.chat.decode([i for i in ids if i not in self.chat.stop_ids]) for ids in answers]
        return texts[0] if single else texts

    def generate_ids(
        self, prompts: Sequence[Sequence[int]], adapters: Sequence[Any], sampling: SamplingParams, seed: int | None
    ) -> list[list[int]]:
        """Run `generate` on token ids. An answer that ends with a stop token includes it.

        Args:
            prompts: The token ids of each prompt.
            adapters: An `Adapter`, a passage `Selection` or None for each prompt.
            sampling: The decoding parameters.
            seed: Prompt i is sampled with the seed `seed + i`. None uses a random seed.
        """
        for adapter in {id(adapter): adapter for adapter in adapters}.values():
            self._require_fits(adapter)
        limit = self.base.config.max_position_embeddings
        for ids in prompts:
            require(
                len(ids) + sampling.max_new_tokens <= limit,
                f"A prompt of {len(ids)} tokens and {sampling.max_new_tokens} new tokens exceed the base's limit of "
                f"{limit}. Shorten it, or internalize the long part.",
            )
        rngs = (np.random.default_rng(None if seed is None else seed + i) for i in range(len(prompts)))
        sequences = [SequenceState(np.array(ids), self.chat.stop_ids, sampling, next(rngs)) for ids in prompts]
        groups = [
            SequenceGroup([sequences[i] for i in indices], partial(self._load_adapter, adapters[indices[0]]))
            for indices in group_prompts(prompts, adapters)
        ]
        generate_groups(self.base, groups, description="Answering", runtime=self.runtime)
        return [sequence.output_ids for sequence in sequences]

    def _load_adapter(self, source: Adapter | Selection | None) -> Adapter | None:
        return self.passage_cache.load_adapter(source) if isinstance(source, Selection) else source

    def _require_fits(self, adapter: object) -> None:
        if isinstance(adapter, Adapter):
            adapter.require_fits(self.base)
        elif not isinstance(adapter, Selection | None):
            raise CtxToLoraError(
                f"{adapter!r} is not an Adapter. Get one from `internalize`, `build_index`, `solve` or "
                "`Adapter.from_pretrained`."
            )


def _validate_documents(texts: Sequence[str]) -> None:
    require(isinstance(texts, Sequence), f"A document must be text, not {type(texts).__name__}.")
    for index, document in enumerate(texts, 1):
        label = "The document" if len(texts) == 1 else f"Document {index}"
        require(isinstance(document, str), f"{label} must be text, not {type(document).__name__}.")
        require(document.strip(), f"{label} is empty. Give it some text.")
        require_unicode(document)


def load_chat_formats(stored: Checkpoint, base: str, reader: str) -> tuple[ChatFormat, ChatFormat | None]:
    """Return the chat formats for prompts and for documents that a checkpoint was trained with."""
    if stored.chat is None:
        return ChatFormat.from_pretrained(base, answer_space=False), DocToLoraFormat.from_pretrained(reader)
    try:
        chat, documents = ChatFormat.from_settings(base, stored.chat), stored.context_chat
        if documents is None:
            return chat, None
        kind = {None: ChatFormat, DocToLoraFormat.NAME: DocToLoraFormat}[documents.get("documents")]
        return chat, kind.from_settings(reader, documents)
    except KeyError as error:
        raise CtxToLoraError(f"The chat format in {stored.directory} is damaged ({error}). Restore it.") from error
