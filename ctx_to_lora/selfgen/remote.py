"""The back end that sends requests to an OpenAI-compatible server."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ctx_to_lora.openai_client import Endpoint, EndpointError, map_concurrently
from ctx_to_lora.selfgen.backend import TOO_LONG, UNFINISHED, CompletionOutput, Request, Scores
from ctx_to_lora.selfgen.local import LocalBackend
from ctx_to_lora.top_k import ZERO_LOGPROB

_JOINER = "\u2060"  # invisible; stops a server from parsing a control token in a document


class RemoteBackend:
    """`base` scores any answer that the server returns without log-probabilities in the base's vocabulary."""

    def __init__(self, endpoint: Endpoint, concurrency: int, base: LocalBackend) -> None:
        self.endpoint = endpoint
        self.concurrency = concurrency
        self.base = base
        self.chat = base.chat
        self._takes_logprobs = True
        # The base's control tokens, and patterns for those of other models.
        controls = [*map(re.escape, self.chat.template.controls), r"<\|[^\s<]{1,40}\|>", r"<\w{1,9}_of_turn>"]
        self._controls = re.compile("|".join(controls))

    def complete(
        self, groups: Sequence[Sequence[Request]], max_tokens: int, temperature: float, top_k: int = 0
    ) -> list[list[CompletionOutput]]:
        requests = [request for group in groups for request in group]
        replies = map_concurrently(
            lambda r: self._request_completion(r, max_tokens, temperature, top_k), requests, self.concurrency
        )
        flat = iter(list(tqdm(replies, "Asking", len(requests), leave=False, unit="text", delay=3)))
        completions = [list(islice(flat, len(group))) for group in groups]
        for group, done in zip(groups, completions, strict=True):
            if top_k and (unscored := [i for i, c in enumerate(done) if c.text and not (c.problem or c.scores)]):
                scored = self.base.score([group[i] for i in unscored], [done[i].text for i in unscored], top_k)
                for i, completion in zip(unscored, scored, strict=True):
                    done[i] = replace(completion, scored_by_base=True)
        return completions

    def _request_completion(
        self, request: Request, max_tokens: int, temperature: float, top_k: int
    ) -> CompletionOutput:
        messages = [
            {**message, "content": self._escape_control_tokens(message["content"])} for message in request.messages
        ]
        body = {"max_tokens": max_tokens, "temperature": temperature, "top_p": 0.95, "seed": request.seed % 2**31}
        logprobs = {"logprobs": True, "top_logprobs": top_k} if top_k and self._takes_logprobs else {}
        try:
            reply = self.endpoint.complete_chat(messages, **body, **logprobs)
        except EndpointError as error:
            error_text = str(error).removeprefix(self.endpoint.url).lower()
            if error.status not in (400, 403, 413, 422):
                raise
            if logprobs and "logprobs" in error_text:
                self._takes_logprobs = False
                return self._request_completion(request, max_tokens, temperature, 0)
            if error.status == 413 or (error.status != 403 and "context" in error_text):
                return CompletionOutput("", TOO_LONG)
            raise
        completion = CompletionOutput(reply.text.replace(_JOINER, "").strip())
        if reply.finish_reason != "stop":
            return replace(completion, problem=UNFINISHED)
        return (
            replace(completion, scores=self._parse_scores(reply.logprobs, reply.text, top_k))
            if logprobs
            else completion
        )

    def _escape_control_tokens(self, text: str) -> str:
        return self._controls.sub(lambda found: f"{found[0][0]}{_JOINER}{found[0][1:]}", text)

    def _parse_scores(self, entries: Any, text: str, top_k: int) -> Scores | None:
        """Return None unless the entries are complete and their tokens decode to `text` in the base's vocabulary."""
        try:
            tokens = [self._find_token_id(entry) for entry in entries]
            ids = np.zeros((len(tokens), top_k), np.int64)
            logprobs = np.zeros(ids.shape, np.float32)
            for row, entry in enumerate(entries):
                others = [
                    (self._find_token_id(other), other["logprob"]) for other in entry["top_logprobs"][top_k - 1 :: -1]
                ]
                # None is a token without an id, such as a partial character. Its mass goes to the remainder.
                top = {token: float(logprob) for token, logprob in others if token is not None}
                ranked = sorted(top, key=top.__getitem__, reverse=True)
                if len(entry["top_logprobs"]) < top_k or 2 * len(ranked) < top_k:
                    return None
                padding = top_k - len(ranked)
                ids[row] = ranked + ranked[:1] * padding
                logprobs[row] = [top[t] for t in ranked] + [ZERO_LOGPROB] * padding
        except (LookupError, TypeError, ValueError, AttributeError):
            return None
        known = [token for token in tokens if token is not None]
        is_valid = not np.isnan(logprobs).any() and (np.exp(logprobs).sum(-1) < 1.01).all()
        if not is_valid or len(known) < len(tokens) or self.chat.decode(known) != text.strip():
            return None
        return Scores(known, ids, logprobs.clip(ZERO_LOGPROB, 0))

    def _find_token_id(self, entry: dict[str, Any]) -> int | None:
        """llama.cpp returns each token's id. The standard API returns only its text."""
        if "id" in entry:
            return int(entry["id"]) if 0 <= entry["id"] < self.chat.vocab_size else None
        if control := self.chat.template.controls.get(entry["token"]):
            return control["id"]
        ids = self.chat.encoder.reference.encode(entry["token"], add_special_tokens=False).ids
        return ids[0] if len(ids) == 1 and "\ufffd" not in entry["token"] else None
