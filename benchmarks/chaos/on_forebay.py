"""The work, on Forebay. Its settings come from the environment."""

from typing import Any

from forebay import create_app, current_client

app = create_app("chaos")
CHAT = "forebay.chat"


@app.task(name="own")
async def own(body: dict[str, Any]) -> dict[str, Any]:
    return {"id": (await current_client().chat(body)).text}


@app.task(name="callback", bind=True)
async def callback(self: Any, reply: dict[str, Any], prompt: str) -> None:
    await current_client().chat(f"callback {prompt} {reply['id']} {self.request.id}")
