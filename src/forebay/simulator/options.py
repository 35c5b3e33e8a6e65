"""What the simulator offers, and how it misbehaves."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Fault = Literal["none", "closed", "hang", "error", "dead", "overloaded", "rate_limited", "refuse", "lie", "asleep"]

CHARACTERS_A_TOKEN = 4

PROFILES: dict[str, dict[str, Any]] = {
    "quick": {"first_token_seconds": 0.02, "token_seconds": 0.002},
    # Fitted to vLLM 0.32 with SmolLM2-135M on one core, by `make bench-gpu-time ARGS=fit`.
    "cpu": {
        "slots": 8,
        "memory_tokens": 4480,
        "block_tokens": 128,
        "step_tokens": 2048,
        "max_model_len": 2048,
        "step_seconds": 0.0652,
        "token_seconds": 0.0064,
        "prefill_token_seconds": 0.0041,
    },
    # Worked out, and not measured. docs/commands.md has the figures of the model and the card that it stands for.
    "gpu-like": {
        "memory_tokens": 400_000,
        "max_model_len": 2**17,
        "step_seconds": 0.006,
        "token_seconds": 0.000032,
        "prefill_token_seconds": 0.000032,
        "context_token_seconds": 0.000000049,
    },
}
"""The sets of options that `forebay simulate --profile` starts from."""


class Options(BaseModel):
    """The simulator's options, all of which can change while it runs."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(default="simulator", min_length=1)
    adapters: tuple[str, ...] = ()
    """Names of LoRA adapters on the model."""
    any_model: bool = False
    """Answer for every name, and list none."""
    kind: Literal["generate", "embed", "transcribe", "both"] = "both"
    """Which routes exist. `embed` has those of all pooling models, and `both` has all, as no real vLLM does."""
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
    """The size of the prefix cache. With steps the cache is in `memory_tokens`."""
    block_tokens: int = Field(default=16, ge=1)
    """The cache has only whole blocks of this many tokens."""
    step_seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    """Above 0, requests share steps as in vLLM, and so slow each other. A step takes this long, and `token_seconds`
    and `prefill_token_seconds` more for each token that it writes and reads."""
    step_tokens: int = Field(default=8192, ge=1)
    """The most tokens that a step reads and writes."""
    context_token_seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    """The time added to a step for each token that its sequences have in memory."""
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

    @property
    def pool_tokens(self) -> int:
        return self.memory_tokens or self.slots * self.max_model_len

    @property
    def has_cache(self) -> bool:
        return bool(self.cache_tokens or self.step_seconds)
