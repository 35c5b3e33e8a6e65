"""Load that is made up, from distributions of arrivals and of sizes."""

import math
import random
from collections.abc import Callable

from forebay.errors import ConfigurationError
from forebay.workload.arrivals import MOST_TOKENS, Arrival

Draw = Callable[[random.Random], float]


def synthesize(
    count: int, rate: float, arrivals: str, prompt_tokens: str, output_tokens: str, seed: int
) -> list[Arrival]:
    """Make a workload. Times, prompts and answers each have their own generator, so changing one leaves the rest."""
    gap = _gaps(arrivals, rate)
    prompt, output = _sizes(prompt_tokens, "--prompt-tokens"), _sizes(output_tokens, "--output-tokens")
    for_gaps, for_prompts, for_outputs = (random.Random(f"{seed} {part}") for part in range(3))
    made, at = [], 0.0
    for _ in range(count):
        made.append(Arrival(at, _whole(prompt(for_prompts)), _whole(output(for_outputs))))
        at += gap(for_gaps)
    return made


def _gaps(text: str, rate: float) -> Draw:
    match _parts(text):
        case "constant", []:
            return lambda _: 1 / rate
        case "poisson", []:
            return lambda generator: generator.expovariate(rate)
        case "gamma", [spread] if 0.01 <= spread <= 100:
            return lambda generator: generator.gammavariate(spread**-2, spread**2 / rate)
    raise ConfigurationError("Bad flag --arrivals: expected constant, poisson or gamma:CV, with CV from 0.01 to 100")


def _sizes(text: str, flag: str) -> Draw:
    match _parts(f"fixed:{text}" if text[:1].isdigit() else text):
        case "fixed", [size] if size >= 1:
            return lambda _: size
        case "uniform", [low, high] if low <= high:
            return lambda generator: generator.randint(int(low), int(high))
        case "normal", [mean, deviation]:
            return lambda generator: generator.gauss(mean, deviation)
        case "lognormal", [median, sigma] if median > 0 and sigma <= 10:
            return lambda generator: generator.lognormvariate(math.log(median), sigma)
        case "exponential", [mean] if mean > 0:
            return lambda generator: generator.expovariate(1 / mean)
    raise ConfigurationError(
        f"Bad flag {flag}: expected a number, uniform:LOW,HIGH, normal:MEAN,SD, lognormal:MEDIAN,SIGMA or "
        f"exponential:MEAN. LOW is at most HIGH, SIGMA at most 10, and any number at most {MOST_TOKENS:,}."
    )


def _parts(text: str) -> tuple[str, list[float]] | None:
    name, _, rest = text.partition(":")
    try:
        numbers = [float(part) for part in rest.split(",")] if rest else []
    except ValueError:
        return None
    return (name, numbers) if all(0 <= number <= MOST_TOKENS for number in numbers) else None


def _whole(size: float) -> int:
    return min(max(round(size), 1), MOST_TOKENS)
