"""For real vLLM: under /starved, a long request makes torch ask for a petabyte, and vLLM answers for that."""


class Starve:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope.get("path", "").startswith("/starved"):
            scope["path"] = scope["path"].removeprefix("/starved")
            if int(dict(scope["headers"]).get(b"content-length", 0)) > 500:
                __import__("torch").empty(2**48)
        await self.app(scope, receive, send)
