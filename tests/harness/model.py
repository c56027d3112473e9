"""A scripted model on loopback. It speaks the four streaming APIs that the agents use."""

import itertools
import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from harness import until

numbers = itertools.count(1)


class Call(NamedTuple):
    name: str
    arguments: dict
    namespace: str = ""  # Only Codex has tools in namespaces.


class Think(NamedTuple):
    text: str


class Fail(NamedTuple):
    status: int


class End(NamedTuple):
    """How a reply ends. Each API has its own words for "length" and "filter"."""

    reason: str = ""
    tokens: int = 0  # that the request is said to have held; many make an agent compact


PLAIN_END = End()


class Hold:
    """Keeps a reply open until it is released. With `tick`, it streams numbered text meanwhile."""

    def __init__(self, tick=None, every=0.05):
        self.tick, self.every = tick, every
        self.reached, self.released = threading.Event(), threading.Event()
        self.ticks = 0

    @classmethod
    def persistent(cls, seconds):
        """A model that takes this long, counted from its request."""
        hold = cls()

        def release_later():
            hold.reached.wait()
            hold.released.wait(seconds)
            hold.release()

        threading.Thread(target=release_later, daemon=True).start()
        return hold

    def wait(self):
        until(self.reached.is_set, lambda: "the model was never asked")

    def release(self):
        self.released.set()

    def __iter__(self):
        self.reached.set()
        while not self.released.wait(self.every):
            if self.tick:
                self.ticks += 1
                yield self.tick.format(self.ticks)


def chat_completions(steps, end=PLAIN_END):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}

    calls = 0
    yield chunk({"role": "assistant"})
    for step in steps:
        if isinstance(step, Call):
            function = {"name": step.name, "arguments": json.dumps(step.arguments)}
            call = {"index": calls, "id": f"call_{next(numbers)}", "type": "function"}
            yield chunk({"tool_calls": [{**call, "function": function}]})
            calls += 1
        elif isinstance(step, Think):
            yield chunk({"reasoning_content": step.text})
        else:
            yield chunk({"content": step})
    tokens = end.tokens or 10
    usage = {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10}
    reason = {"filter": "content_filter"}.get(end.reason, end.reason)
    yield {**chunk({}, reason or ("tool_calls" if calls else "stop")), "usage": usage}
    yield "[DONE]"


def anthropic(steps, end=PLAIN_END):
    usage = {"input_tokens": end.tokens or 10, "output_tokens": 10}
    message = {"id": f"msg_{next(numbers)}", "type": "message", "role": "assistant", "model": "m"}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    reason = "end_turn"
    for index, (is_text, group) in enumerate(itertools.groupby(steps, lambda s: type(s) is str)):
        if is_text:
            block = {"type": "text", "text": ""}
            deltas = ({"type": "text_delta", "text": text} for text in group)
        else:
            call, reason = next(group), "tool_use"
            block = {"type": reason, "id": f"toolu_{next(numbers)}", "name": call.name, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}]
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = {"length": "max_tokens", "filter": "refusal"}.get(end.reason, end.reason) or reason
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def responses(steps, end=PLAIN_END):
    response = {"id": f"resp_{next(numbers)}"}
    yield {"type": "response.created", "response": response}
    for is_text, group in itertools.groupby(steps, lambda step: type(step) is str):
        if is_text:
            item = {"type": "message", "id": f"msg_{next(numbers)}", "role": "assistant"}
            yield {"type": "response.output_item.added", "item": {**item, "content": []}}
            whole = ""
            for text in group:
                whole += text
                yield {"type": "response.output_text.delta", "delta": text}
            item["content"] = [{"type": "output_text", "text": whole}]
        else:
            call = next(group)
            item = {"type": "function_call", "call_id": f"call_{next(numbers)}", "name": call.name}
            item["arguments"] = json.dumps(call.arguments)
            if call.namespace:
                item["namespace"] = call.namespace
        yield {"type": "response.output_item.done", "item": item}
    if end.tokens:
        usage = {"input_tokens": end.tokens, "output_tokens": 10, "total_tokens": end.tokens + 10}
        response = {**response, "usage": usage}
    reason = {"length": "max_output_tokens", "filter": "content_filter"}.get(end.reason, end.reason)
    if reason:
        response = {**response, "status": "incomplete", "incomplete_details": {"reason": reason}}
    yield {"type": "response.incomplete" if reason else "response.completed", "response": response}


def gemini(steps, end=PLAIN_END):
    def chunk(part, **rest):
        return {"candidates": [{"content": {"role": "model", "parts": [part]}, **rest}]}

    for step in steps:
        is_call = isinstance(step, Call)
        call = is_call and {"functionCall": {"name": step.name, "args": step.arguments}}
        yield chunk(call or {"text": step})
    reason = {"length": "MAX_TOKENS", "filter": "SAFETY"}.get(end.reason, end.reason)
    last = chunk({"text": ""}, finishReason=reason or "STOP")
    if end.tokens:
        last["usageMetadata"] = {"promptTokenCount": end.tokens, "totalTokenCount": end.tokens}
    yield last


APIS = {
    "/chat/completions": chat_completions,
    "/v1/messages": anthropic,
    "/responses": responses,
    ":streamGenerateContent": gemini,
}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


def send_json(http, value):
    http.send_response(200)
    http.send_header("Content-Type", "application/json")
    http.end_headers()
    http.wfile.write(json.dumps(value).encode())


class Model:
    """`on(words, reply...)` scripts the replies to a prompt. Each is a step, or a list."""

    def __init__(self):
        self.requests = []
        self.keys = []
        self.times = []
        self.answers_as = None  # the name that a gateway gives the model in its answers
        self.summary = ""  # for Gemini, which compacts by a request that does not stream
        self._scripts = {}
        self._holds = []
        model = self

        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                model.keys.append(self.headers.get("Authorization"))
                try:
                    model._answer(self, body)
                except OSError:
                    pass  # the agent hung up, which is how it aborts

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def on(self, words, *replies, needs_tools=True):
        replies = [reply if type(reply) is list else [reply] for reply in replies]
        self._holds += [step for reply in replies for step in reply if isinstance(step, Hold)]
        self._scripts[words] = deque(replies), needs_tools

    def asked(self, words):
        """The requests in which some user message holds these words."""
        return [
            request
            for request in list(self.requests)
            if any(m["role"] == "user" and words in text_of(m) for m in request.get("messages", []))
        ]

    def tool_results(self, request=-1):
        return [text_of(m) for m in self.requests[request]["messages"] if m["role"] == "tool"]

    def _reply_to(self, body):
        messages = body.get("messages") or body.get("input") or body.get("contents")
        # What a Codex subagent is told has a recipient, and no role.
        talk = json.dumps([m for m in messages if m.get("role") == "user" or "recipient" in m])
        latest = max(self._scripts, key=talk.rfind, default="")
        replies, needs_tools = self._scripts.get(latest, ([], False))
        is_scripted = replies and latest in talk and (body.get("tools") or not needs_tools)
        return replies.popleft() if is_scripted else ["ok"]

    def _answer(self, http, body):
        api = next((api for path, api in APIS.items() if path in http.path), None)
        if ":generateContent" in http.path and self.summary:
            self.requests.append(body)
            send_json(http, next(gemini([self.summary])))
            return
        if api is None or "count_tokens" in http.path:
            http.send_error(404)
            return
        if api is anthropic and body.get("max_tokens") == 1:  # Claude checks that a model exists.
            send_json(http, next(anthropic([]))["message"])
            return
        self.requests.append(body)
        self.times.append(time.monotonic())
        reply = self._reply_to(body)
        if isinstance(reply[0], Fail):
            http.send_response(reply[0].status)
            http.end_headers()
            http.wfile.write(b'{"error": {"message": "scripted failure"}}')
            return
        http.send_response(200)
        http.send_header("Content-Type", "text/event-stream")
        http.end_headers()
        end = next((step for step in reply if type(step) is End), PLAIN_END)
        reply = [step for step in reply if step is not end]
        steps = (piece for step in reply for piece in (step if type(step) is Hold else [step]))
        for event in api(steps, end):
            if "message" in event:  # Claude keeps this name in its transcript.
                event["message"]["model"] = self.answers_as or body["model"]
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = event if event == "[DONE]" else json.dumps(event)
            http.wfile.write(f"{name}data: {data}\n\n".encode())

    def close(self):
        for hold in self._holds:
            hold.release()
        self._server.shutdown()
        self._server.server_close()
