"""Replies with status 200 that hold no plain answer, and a server that gives each to the prompt of its name."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

CALLS = [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]


def choice(content, finish_reason="stop", **more):
    return {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish_reason}


def chat(*choices, tokens=50):
    numbered = [each | {"index": index} for index, each in enumerate(choices)]
    return {"choices": numbered, "usage": {"prompt_tokens": 1, "completion_tokens": tokens}}


UNUSABLE = {
    "thinking": (chat(choice(None, "length", reasoning="First I add")), "truncated_output", "still reasoning"),
    "unclosed": (chat(choice("<think>First I add", "length")), "truncated_output", "still reasoning"),
    "misplaced": (chat(choice(None, reasoning="Lisbon")), "empty_output", "`reasoning`"),
    "refusal": (chat(choice(None, refusal="I cannot help.")), "refused_output", "I cannot help."),
    "filtered": (chat(choice("Some", "content_filter")), "refused_output", "content filter"),
    "loop": (chat(choice("a a a", "repetition")), "truncated_output", "repetition"),
    "invisible": (chat(choice("\u200b\n")), "empty_output", "no text"),
    "other tags": (chat(choice("[THINK]hm[/THINK]")), "empty_output", "`reasoning`"),
    "blank": (chat(choice("")), "empty_output", "no text"),
    "no choices": (chat(), "empty_output", "no choices"),
    "context": (chat(choice("Tides are", "length"), tokens=3), "truncated_output", "context"),
}
"""Each with its code and a part of its message, for a request whose max_tokens is 50."""
USABLE = {
    "cut": chat(choice("Tides are caused by", "length")),
    "tags": chat(choice('<think>hm</think>\n{"ok": true}')),
    "closing tag": chat(choice('hm</think>{"ok": true}')),
    "parts": chat(choice([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": '{"ok": true}'}])),
    "tools": chat(choice(None, "tool_calls", tool_calls=CALLS)),
    "logprob": chat(choice("a") | {"logprobs": {"content": [{"token": "a", "logprob": float("-inf")}]}}),
}
BAD_VECTORS = {
    "nan": {"data": [{"embedding": [0.5, float("nan")]}]},
    "infinite": {"data": [{"embedding": [float("-inf")]}]},
    "nulls": {"data": [{"embedding": [None, 0.5]}]},
    "packed nan": {"data": [{"embedding": "AADAfw=="}]},
    "no data": {"data": []},
}


def strict_loads(text):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(text, parse_constant=refuse)


@contextmanager
def odd_server():
    """`replies` has a reply for a prompt's first line, or a function of the body that gives one."""
    replies = {name: reply for name, (reply, *_) in UNUSABLE.items()} | USABLE | BAD_VECTORS
    seen = SimpleNamespace(url="", bodies=[], replies=replies)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200 if self.path == "/v1/models" else 404, {"data": [{"id": "m"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            prompt = body["input"] if "input" in body else body["messages"][-1]["content"]
            reply = replies.get(str(prompt).partition("\n")[0])
            if reply:
                seen.bodies.append(body)
            fine = {"data": [{"embedding": [0.5]}]} if "input" in body else chat(choice("fine"))
            self.answer(200, reply(body) if callable(reply) else reply or fine)

        def answer(self, status, body):
            content = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        seen.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield seen
        finally:
            server.shutdown()
            thread.join()
