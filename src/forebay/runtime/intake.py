"""The settings by which a message becomes a job, wherever that happens."""

from dataclasses import dataclass
from functools import cached_property

from forebay.admission.sizes import Sizer
from forebay.settings import Settings


@dataclass(frozen=True)
class EnqueueSettings:
    """Its fields are JSON, since it travels in the transport's options, which `celery inspect` shows."""

    model_lanes: dict[str, str]
    capacity: dict[str, int]
    sizer_name: str
    image_tokens: int

    @classmethod
    def of(cls, settings: Settings) -> "EnqueueSettings":
        capacity = settings.capacity.model_dump(exclude_none=True)
        return cls(settings.model_lanes, capacity, settings.scheduling.sizer, settings.scheduling.image_tokens)

    @cached_property
    def sizer(self) -> Sizer:
        return Sizer(self.sizer_name, self.image_tokens)
