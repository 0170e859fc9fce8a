"""An OpenAI-compatible server on loopback, which runs a plain forward pass, and can be made to fail."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread

import torch
from parts import plain_logprobs, tiny_network
from transformers import AutoModelForCausalLM, AutoTokenizer


def answering_model(folder, tokenizer, seed=0):
    """Save a random model whose head has a bias towards the answers' tokens, as a real one prefers them."""
    network = tiny_network("phi", len(tokenizer), seed=seed)
    answers = {f"{space}{text}" for space in ("", " ") for text in ("(", *"ABCD", "(A", "(B", "(C", "(D")}
    with torch.no_grad():
        for token, index in tokenizer.get_vocab().items():
            if token.replace("Ġ", " ").replace("▁", " ") in answers:
                network.lm_head.bias[index] = 14
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class ModelServer:
    """By default it replies as vLLM's documentation and source say that vLLM does."""

    name: str = "served"
    shape: str = "legacy"
    """Or "chat", as llama.cpp replies, or "none" for no log-probabilities."""
    most_listed: int = 20
    context: int = 2048
    key: str | None = None
    hidden: tuple = ()
    """Tokens that are never listed."""
    failures: list = field(default_factory=list)
    """Statuses with which the next requests are answered."""
    fails_after: int | None = None
    """Every request after so many gets a 500."""
    requests: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    url: str = ""

    def load(self, folder):
        self.network = AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def questions_asked(self, word):
        return [each["prompt"] for each in self.requests if word in each["prompt"]]

    def reply(self, path, request, headers):
        self.headers.append(headers)
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return _error(401, f"Incorrect API key: {headers.get('authorization')}")
        if path == "/v1/models":
            return 200, {"data": [{"id": self.name, "max_model_len": self.context}]}
        if path != "/v1/completions" or request["model"] != self.name:
            return _error(404, "It does not exist.")
        self.requests.append(request)
        if self.failures:
            return _error(self.failures.pop(0), "Busy.")
        if self.fails_after is not None and len(self.requests) > self.fails_after:
            return _error(500, "The engine died.")
        if request.get("logprobs", 0) > self.most_listed:
            return _error(400, f"Requested sample logprobs is greater than max allowed: {self.most_listed}")
        prompt = request["prompt"]
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if len(ids) + request["max_tokens"] > self.context:
            return _error(400, f"This model's maximum context length is {self.context} tokens.")
        return 200, {
            "choices": [self._next_token(ids, request) if "logprobs" in request else self._text(ids, request)]
        }

    def _text(self, ids, request):
        written = self.network.generate(
            torch.tensor([ids]), max_new_tokens=request["max_tokens"], do_sample=False
        )
        return {"text": self.tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True)}

    def _next_token(self, ids, request):
        logprobs = (plain_logprobs(self.network, ids)[-1] / request["temperature"]).log_softmax(-1)
        listed = [
            (self._spelt(index), logprobs[index].item()) for index in logprobs.topk(request["logprobs"])[1]
        ]
        listed = [pair for pair in listed if pair[0] not in self.hidden]
        sampled, value = "rare", logprobs.min().item()
        if self.shape == "chat":
            top = [{"token": token, "logprob": logprob} for token, logprob in listed]
            shaped = {"content": [{"token": sampled, "logprob": value, "top_logprobs": top}]}
        else:
            shaped = {"tokens": [sampled], "top_logprobs": [{sampled: value, **dict(reversed(listed))}]}
        return {"text": sampled, "logprobs": None if self.shape == "none" else shaped}

    def _spelt(self, index):
        return self.tokenizer.convert_ids_to_tokens(int(index)).replace("Ġ", " ").replace("▁", " ")


@contextmanager
def serving(folder, **options):
    server, one_at_a_time = ModelServer(**options), Lock()
    server.load(folder)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            with one_at_a_time:
                status, reply = server.reply(self.path, json.loads(body or "{}"), headers)
            content = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}/v1"
        Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            listener.shutdown()


def _error(status, message):
    return status, {"error": {"message": message, "code": status}}
