"""What the simulator offers, and how it misbehaves."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Fault = Literal["none", "closed", "hang", "error", "dead", "overloaded", "rate_limited", "refuse", "lie", "asleep"]


class Options(BaseModel):
    """The simulator's options, all of which can change while it runs."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(default="simulator", min_length=1)
    adapters: tuple[str, ...] = ()
    """Names of LoRA adapters on the model."""
    any_model: bool = False
    """Answer for every name, and list none."""
    kind: Literal["generate", "embed", "both"] = "both"
    """Which routes exist. A real vLLM is never `both`."""
    slots: int = Field(default=256, ge=1)
    """How many sequences run at once. A request has one for each prompt and each of its `n` answers."""
    memory_tokens: int | None = Field(default=None, ge=1)
    """The prompts and answers that fit its memory at once. A request queues until there is room for it."""
    max_waiting: int | None = Field(default=None, ge=0)
    """How many requests may queue. Any more draw a 429."""
    metrics: bool = True
    """Whether it has /metrics."""
    first_token_seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    token_seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    prefill_token_seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    """The time added before the first token for each token of the prompt that is not in the cache."""
    cache_tokens: int = Field(default=0, ge=0)
    """The size of the prefix cache."""
    output_tokens: int = Field(default=16, ge=1)
    """The length of an answer that `max_tokens` does not cut, and `min_tokens` does not lengthen."""
    max_model_len: int = Field(default=32768, ge=1)
    dimensions: int = Field(default=16, ge=1, le=2**16)
    """The length of an embedding."""
    api_key: str | None = None
    poison: str | None = None
    """A request whose prompt holds this text always draws a 500."""
    fault: Fault = "none"
    """`closed` shuts the port. `hang` stops the engine and `error` answers 500, both behind a healthy /health.
    `dead` answers 500 with /health at 503. `overloaded` answers 503, and `rate_limited` 429 with Retry-After.
    `refuse` answers 400 to everything, `lie` 500 to all but canaries, and `asleep` hangs and says so in /metrics."""
