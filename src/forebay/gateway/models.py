"""The bodies of the gateway's own routes. Where OpenAI has the route, they have its fields."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from forebay.protocol.routes import CHAT, ROUTE_OF_URL
from forebay.settings.values import Lane

if TYPE_CHECKING:
    Endpoint = str
else:
    Endpoint = Literal[*ROUTE_OF_URL]
BatchStatus = Literal[
    "validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"
]
JobStatus = Literal["queued", "in_progress", "completed", "failed", "expired", "cancelled"]
WebhookUrl = Annotated[str, Field(max_length=2048, description="Told of the end, if the operator allows its host.")]
LONGEST_WINDOW_SECONDS = 30 * 86_400


class _Asked(BaseModel):
    model_config = ConfigDict(strict=True)


class ExpiresAfter(_Asked):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=10**9)


class NewBatch(_Asked):
    input_file_id: str = Field(max_length=256)
    endpoint: Endpoint
    completion_window: str = Field(
        default="24h", pattern=r"^[1-9][0-9]{0,6}[smhd]$", description="A time such as 90s, 30m or 24h, up to 30d."
    )
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
        ]
        | None
    ) = None
    output_expires_after: ExpiresAfter | None = None
    webhook_url: WebhookUrl | None = None

    @property
    def window_seconds(self) -> int:
        return int(self.completion_window[:-1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[self.completion_window[-1]]


class NewJob(_Asked):
    model_config = ConfigDict(extra="forbid")

    url: Endpoint = CHAT.path
    body: dict[str, Any] = Field(description="The request, as that route takes it.")
    lane: Lane | None = None
    expires_in_seconds: float | None = Field(default=None, gt=0, le=10**7, description="Unless it has started by then.")
    webhook_url: WebhookUrl | None = None


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: Problem


class File(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"


class DeletedFile(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class LineError(BaseModel):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class LineErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[LineError]


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputDetails(BaseModel):
    cached_tokens: int = 0


class OutputDetails(BaseModel):
    reasoning_tokens: int = 0


class BatchUsage(BaseModel):
    input_tokens: int = 0
    input_tokens_details: InputDetails
    output_tokens: int = 0
    output_tokens_details: OutputDetails
    total_tokens: int


class Batch(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: Endpoint
    model: str | None = Field(default=None, description="If all its rows name the same.")
    status: BatchStatus
    input_file_id: str
    output_file_id: str | None = None
    error_file_id: str | None = None
    completion_window: str
    errors: LineErrors | None = None
    request_counts: RequestCounts
    usage: BatchUsage
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None


class _List(BaseModel):
    object: Literal["list"] = "list"
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(_List):
    data: list[File]


class BatchList(_List):
    data: list[Batch]


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "forebay"
    max_model_len: int | None = Field(default=None, description="The least that any of its servers allows.")


class Version(BaseModel):
    version: str


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class Reply(BaseModel):
    status_code: int
    request_id: str
    body: Any


class Failure(BaseModel):
    code: str
    message: str


class Job(BaseModel):
    id: str
    object: Literal["job"] = "job"
    status: JobStatus
    response: Reply | None = Field(default=None, description="The answer, or the refusal of the request.")
    error: Failure | None = Field(default=None, description="Why it has neither.")
    retried_as: str | None = Field(default=None, description="The job that runs it again, whose status this then is.")
