"""The OpenAI API's requests and errors."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from starlette.responses import JSONResponse

from ctx_to_lora.engine.sampling import SamplingParams
from ctx_to_lora.errors import CtxToLoraError, require

Body = TypeVar("Body", bound=BaseModel)

FILES_ROUTE = "/v1/documents/files"

# Fields that clients routinely send, and that do not affect the answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "prompt_cache_key", "safety_identifier"}
_NEUTRAL: tuple[object, ...] = (None, False, [], {}, "none", "auto", {"type": "text"}, ["text"])


# A template renders its variables outside any message, where text could form a control token. So string values are
# restricted to plain words.
TemplateVariable = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$", max_length=100)]
TemplateWord = Annotated[str, Field(pattern=r"^[\w .,:-]*$", max_length=100)]


class ApiError(CtxToLoraError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


def build_server_error() -> ApiError:
    return ApiError(500, "server_error", "The server failed on this request. Its log says why.")


def parse_request(kind: type[Body], content: bytes | dict[str, str]) -> Body:
    """Validate a JSON body, or query parameters."""
    try:
        if isinstance(content, dict):
            return kind.model_validate_strings(content)
        return kind.model_validate_json(content, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))[:100]
        message = f"{location or 'The request'}: {first['msg'].removeprefix('Value error, ')}"
        raise ApiError(400, "invalid_request", message, location or None) from error


class DocumentOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str | None = Field(None, max_length=200)
    retrieval: bool = True  # if false, only one adapter of the whole text is stored
    deduplicate: bool = False  # if true, a stored document with the same text is returned instead of a new one

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        require(self.retrieval or not self.deduplicate, "deduplicate compares stored texts, so it needs retrieval.")
        return self


class FileOptions(DocumentOptions):
    skip_scanned_pages: bool = False


class DocumentRequest(DocumentOptions):
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        require(all(isinstance(text, str) for text in texts), "Only parts of the type text are supported.")
        return "\n".join(map(str, texts))


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str = Field(max_length=500)
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    max_input_tokens: int | None = Field(None, gt=0)
    truncation: Literal["auto", "disabled"] = "disabled"
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # vLLM clients send 0 or -1 for no limit
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    ignore_eos: bool = False
    n: int = Field(1, gt=0)
    best_of: int | None = Field(None, gt=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    chat_template_kwargs: dict[TemplateVariable, bool | int | float | TemplateWord | None] = Field({}, max_length=32)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, value in (self.model_extra or {}).items():  # ignoring one would change the answer silently
            require(key in _IGNORED or value in _NEUTRAL, f"{key[:50]!r} is not supported. Leave it out.")
        require(self.candidates >= self.n, f"best_of is {self.best_of}; it must be at least n, which is {self.n}.")
        return self

    @property
    def candidates(self) -> int:
        return self.best_of or self.n

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def chat(self) -> list[dict[str, str]]:
        return [{"role": "system" if m.role == "developer" else m.role, "content": m.content} for m in self.messages]

    def to_sampling_params(self, max_new_tokens: int) -> SamplingParams:
        """Without a temperature, decoding is greedy unless another parameter only has an effect when sampling."""
        samples = self.candidates > 1 or self.top_p < 1 or self.top_k > 0 or self.min_p > 0
        temperature = float(samples) if self.temperature is None else self.temperature
        return SamplingParams(
            max_new_tokens,
            temperature if self.top_p else 0.0,  # top_p=0 selects the most probable token
            self.top_p or 1.0,
            self.top_k if self.top_k > 0 else None,
            self.min_p,
            self.presence_penalty,
            self.frequency_penalty,
        )
