"""From the launcher's arguments to vLLM's."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger("inference_server")

MIDDLEWARE = "inference_server.middleware.Middleware"
DRAIN_SECONDS = 60
"""Without `--shutdown-timeout`, SIGTERM aborts the requests in flight."""

KEEPALIVE_SECONDS = "3700"
"""Longer than a proxy keeps an idle connection, which for Envoy is an hour. Or a request can meet a closing one."""

_TOOL_PARSERS = {
    r"hermes": "hermes",
    r"qwen3-coder|qwen3\.\d": "qwen3_coder",
    r"llama-?3\.[1-3]": "llama3_json",
    r"llama-?4": "llama4_pythonic",
    r"gpt-oss": "openai",
    r"gemma-?4": "gemma4",
    # vLLM's own stops the start of the older models, and refuses a regex or a choice as a constraint.
    r"(mi|mini|dev|magi|code)stral|[mp]ixtral": None,
    r"qwen|qwq|internvl|smollm": "hermes",
}
"""By a pattern in the model's name. The first that matches counts."""
_COMMON_TOOL_PARSER = "hermes"

_LONG_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-pcp": "--prefill-context-parallel-size",
    "-n": "--nnodes",
}

_FLAGS_READ = (
    *_LONG_NAMES.values(),
    *("--config", "--device", "--device-ids", "--distributed-executor-backend", "--data-parallel-backend"),
    *("--host", "--shutdown-timeout", "--otlp-traces-endpoint", "--disable-log-stats"),
    *("--enable-per-request-metrics", "--no-enable-per-request-metrics"),
    *("--enable-prompt-tokens-details", "--no-enable-prompt-tokens-details"),
    *("--enable-auto-tool-choice", "--no-enable-auto-tool-choice", "--tool-call-parser", "--served-model-name"),
)


class UsageError(Exception):
    pass


class Launch(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]
    gpus: int
    """How many this machine has to have."""
    picks_devices: bool


def plan(arguments: Sequence[str], environment: Mapping[str, str]) -> Launch:
    """A default is added only for a flag that the user gave neither directly nor in a `--config` file."""
    if not arguments or arguments[0].startswith("-"):
        raise UsageError("Name the model first: python -m inference_server MODEL [vLLM flags]")
    given = _flags(arguments[1:])
    given = _config_flags(given.get("--config")) | given
    if given.get("--device") == "cpu" or environment.get("VLLM_TARGET_DEVICE") == "cpu":
        raise UsageError("This server never runs on the CPU. Use vLLM's own CPU image for that.")

    defaults = {
        "--host": environment.get("INFERENCE_SERVER_HOST") or "127.0.0.1",
        "--shutdown-timeout": str(DRAIN_SECONDS),
    }
    endpoint, variables = _tracing(environment)
    if endpoint:
        defaults["--otlp-traces-endpoint"] = endpoint
    added = [f"{flag}={value}" for flag, value in defaults.items() if flag not in given]
    # It puts the wait in vLLM's queue into each reply, for the caller's span.
    if not given.keys() & {"--enable-per-request-metrics", "--no-enable-per-request-metrics", "--disable-log-stats"}:
        added.append("--enable-per-request-metrics")
    # Without it a reply never says how much of its prompt came from the cache.
    if not given.keys() & {"--enable-prompt-tokens-details", "--no-enable-prompt-tokens-details"}:
        added.append("--enable-prompt-tokens-details")
    added += _tool_flags(arguments[0], given)
    variables["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = environment.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE") or KEEPALIVE_SECONDS
    return Launch([*arguments, *added, f"--middleware={MIDDLEWARE}"], variables, _gpus(given), "--device-ids" in given)


def _tool_flags(model: str, given: Mapping[str, str]) -> list[str]:
    """vLLM refuses a request with tools unless it has been told in which format the model calls them."""
    if "--no-enable-auto-tool-choice" in given or given.get("--enable-auto-tool-choice") == "False":
        return []
    switch = [] if "--enable-auto-tool-choice" in given else ["--enable-auto-tool-choice"]
    if "--tool-call-parser" in given:
        return switch
    # A model in a mounted folder has only the name under which it is served.
    for name in (model, given.get("--served-model-name", "")):
        for pattern, parser in _TOOL_PARSERS.items():
            if re.search(pattern, name, re.IGNORECASE):
                if parser is None:
                    logger.warning("For tool calls with %s, pass --tool-call-parser mistral.", name)
                return [*switch, f"--tool-call-parser={parser}"] if parser else []
    logger.warning(
        "Tool calls are read as Hermes writes them. If %s has another format, pass --tool-call-parser.", model
    )
    return [*switch, f"--tool-call-parser={_COMMON_TOOL_PARSER}"]


def _flags(arguments: Sequence[str]) -> dict[str, str]:
    flags = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("-"):
            name, has_value, value = argument.partition("=")
            flags[_full_name(name)] = value if has_value else following
    return flags


def _full_name(name: str) -> str:
    """vLLM takes a short form, underscores, and any abbreviation that is not ambiguous."""
    name = _LONG_NAMES.get(name, name.replace("_", "-"))
    longer = [flag for flag in _FLAGS_READ if flag.startswith(name)]
    return longer[0] if len(longer) == 1 and name.startswith("--") else name


def _config_flags(path: str | None) -> dict[str, str]:
    if path is None:
        return {}
    # Imported here so that a machine with nothing installed still hears about its GPU, and not about PyYAML.
    import yaml

    try:
        config = yaml.safe_load(Path(path).read_bytes()) or {}
        return {f"--{name}".replace("_", "-"): str(value) for name, value in config.items()}
    except (OSError, AttributeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read --config {path}: {error}") from None


def _gpus(given: Mapping[str, str]) -> int:
    def number(flag: str, least: int = 1) -> int:
        value = given.get(flag, "1")
        if not value.isdecimal() or int(value) < least:
            raise UsageError(f"{flag} takes a whole number of {least} or more, not {value!r}")
        return int(value)

    is_split = "--data-parallel-size-local" in given
    replicas = number("--data-parallel-size-local", 0) if is_split else number("--data-parallel-size")
    one_replica = math.prod(number(f"--{kind}-parallel-size") for kind in ("tensor", "pipeline", "prefill-context"))
    if "ray" in (given.get("--distributed-executor-backend"), given.get("--data-parallel-backend")):
        # Ray finds the others on other machines.
        return 1
    return max(math.ceil(one_replica * replicas / number("--nnodes")), 1)


def _tracing(environment: Mapping[str, str]) -> tuple[str | None, dict[str, str]]:
    """vLLM reads only some of the standard variables, and its default protocol is not the standard's."""
    variable = environment.get
    if variable("OTEL_SDK_DISABLED", "").lower() == "true" or variable("OTEL_TRACES_EXPORTER") == "none":
        return None, {}
    protocol = (
        variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    )
    endpoint = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not endpoint and (base := variable("OTEL_EXPORTER_OTLP_ENDPOINT")):
        endpoint = base if protocol == "grpc" else f"{base.rstrip('/')}/v1/traces"
    if not endpoint:
        return None, {}
    service = variable("OTEL_SERVICE_NAME") or "vllm"
    return endpoint, {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol, "OTEL_SERVICE_NAME": service}
