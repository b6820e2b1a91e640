"""The handler of one chat completion, from its validated request to its response."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np
from anyio import to_thread

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.engine.sequence import SequenceGroup
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.serve.detokenizer import Detokenizer
from ctx_to_lora.serve.engine_loop import Candidate, Delta
from ctx_to_lora.serve.prompts import Prompt, fit_prompt
from ctx_to_lora.serve.protocol import ApiError, ChatRequest, build_server_error
from ctx_to_lora.serve.service import Service


class ChatCompletionHandler:
    """Its sequences are in the scheduler only while `create_response` or `stream_events` is being awaited."""

    def __init__(
        self,
        service: Service,
        request: ChatRequest,
        chat: ChatFormat,
        prompt: Prompt,
        adapter: Adapter | None,
        start_time: float,
    ) -> None:
        self._service = service
        self._request = request
        self._prompt = prompt
        self._start_time = start_time
        self._needs_ranking = request.candidates > request.n
        self._deltas = asyncio.Queue[Delta | None]()
        self._header = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model}
        if request.truncation == "auto":
            self._header["dropped_messages"] = len(request.messages) - len(prompt.messages)

        prompt_ids = np.array(prompt.ids)
        capacity = service.model.base.config.max_position_embeddings - len(prompt_ids)
        sampling = request.to_sampling_params(request.output_limit or min(service.limits.max_output_tokens, capacity))
        self._candidates = [
            Candidate(
                prompt_ids,
                [] if request.ignore_eos else chat.stop_ids,
                sampling,
                np.random.default_rng(None if request.seed is None else (request.seed + choice) % 2**64),
                choice=choice,
                detokenizer=Detokenizer(chat, request.stop),
                emit=partial(_put_delta, asyncio.get_running_loop(), self._deltas),
                needs_logprob=self._needs_ranking and not service.reward,
            )
            for choice in range(request.candidates)
        ]
        self._group = SequenceGroup(list(self._candidates), lambda: adapter)

    @classmethod
    async def from_request(cls, service: Service, request: ChatRequest) -> "ChatCompletionHandler":
        """Create a handler. All request errors are raised here, before the response starts."""
        start_time = time.perf_counter()
        limits = service.limits
        positions = service.model.base.config.max_position_embeddings
        _require_within("max_tokens", request.output_limit or 0, min(limits.max_output_tokens, positions - 1))
        _require_within("best_of" if request.best_of else "n", request.candidates, limits.max_rows)
        capacity = min(
            limits.max_input_tokens, request.max_input_tokens or positions, positions - (request.output_limit or 1)
        )
        record = service.store.find_record(request.model)
        record = record if record and record.has_text else None

        def prepare_prompt() -> tuple[Adapter | None, ChatFormat, Prompt]:
            adapter = None if record else service.store.load_adapter(request.model)
            chat = service.get_chat_format(adapter.chat_template if adapter else None)
            may_truncate = request.truncation == "auto"
            return adapter, chat, fit_prompt(chat, request.chat, capacity, may_truncate, request.chat_template_kwargs)

        adapter, chat, prompt = await to_thread.run_sync(prepare_prompt)
        if record:
            adapter = await service.retriever.retrieve_adapter(record, prompt.messages)
        return cls(service, request, chat, prompt, adapter, start_time)

    async def create_response(self) -> dict[str, Any]:
        choices = [
            _format_choice(delta, message={"role": "assistant", "content": delta.text, "refusal": None})
            for delta in await self._generate_best()
        ]
        return {**self._header, "object": "chat.completion", "choices": choices, "usage": self._count_usage()}

    async def stream_events(self) -> AsyncGenerator[str, None]:
        """Yield server-sent events. Answers that need ranking are sent complete, at the end."""
        header = {**self._header, "object": "chat.completion.chunk"}
        started_choices = set()

        def format_delta(delta: Delta) -> str:
            content = {"content": delta.text} | ({} if delta.choice in started_choices else {"role": "assistant"})
            started_choices.add(delta.choice)
            return _format_event({**header, "choices": [_format_choice(delta, delta=content)]})

        try:
            if self._needs_ranking:
                yield "".join(map(format_delta, await self._generate_best()))
            else:
                async with aclosing(self._generate_deltas()) as deltas:
                    async for delta in deltas:
                        if delta.text or delta.finish_reason:
                            yield format_delta(delta)
        except ApiError as error:
            yield _format_event(error.body)
            return
        if self._request.stream_options.include_usage:
            yield _format_event({**header, "choices": [], "usage": self._count_usage()})
        yield "data: [DONE]\n\n"

    async def _generate_deltas(self) -> AsyncGenerator[Delta, None]:
        metrics = self._service.metrics
        unfinished_count = len(self._candidates)
        is_first = True
        self._service.engine.submit_group(self._group)
        try:
            while unfinished_count:
                if (delta := await self._deltas.get()) is None:
                    raise build_server_error()
                if is_first:
                    metrics.first_token.observe(time.perf_counter() - self._start_time)
                    metrics.tokens.labels("prompt").inc(len(self._prompt.ids))
                    is_first = False
                metrics.tokens.labels("completion").inc()
                unfinished_count -= bool(delta.finish_reason)
                yield delta
        finally:
            self._service.engine.scheduler.abort_group(self._group)

    async def _generate_best(self) -> list[Delta]:
        async for _ in self._generate_deltas():
            pass
        candidates = self._candidates
        if self._needs_ranking:
            if self._service.reward:
                scores = await self._service.compute_rewards(self._prompt.messages, [each.text for each in candidates])
            else:
                scores = [candidate.logprob / len(candidate.output_ids) for candidate in candidates]
            candidates = [candidates[i] for i in np.argsort(np.negative(scores), kind="stable")[: self._request.n]]
        return [Delta(index, candidate.text, candidate.finish_reason) for index, candidate in enumerate(candidates)]

    def _count_usage(self) -> dict[str, int]:
        prompt_tokens = len(self._prompt.ids)
        completion_tokens = sum(len(candidate.output_ids) for candidate in self._candidates)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def _put_delta(event_loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Delta | None], delta: Delta | None) -> None:
    """Runs on the engine thread. It does not reference the handler, so a finished request is freed immediately."""
    if not event_loop.is_closed():
        event_loop.call_soon_threadsafe(queue.put_nowait, delta)


def _require_within(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ApiError(400, "invalid_request", f"{name} is over this server's limit of {limit}. Ask for less.", name)


def _format_choice(source: Delta, **content: Any) -> dict[str, Any]:
    return {"index": source.choice, **content, "logprobs": None, "finish_reason": source.finish_reason}


def _format_event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
