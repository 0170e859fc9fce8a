"""Time `eval --endpoint` beside the server's own throughput: the same requests, with no client's work.

Start the server yourself, with no cache that outlasts a run (llama.cpp: `--cache-ram 0`).
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

from side_by_side import command_lap, timed

import alignment_lab as lab
from alignment_lab.models.served import CONCURRENT_REQUESTS


def bare_requests(url: str, model: str, prompts: list[str]) -> None:
    """Ask for the token after each prompt and after its identifier, and leave the replies unread."""

    def ask(prompt: str) -> None:
        for text in (prompt, f"{prompt} ("):
            body = json.dumps({"model": model, "prompt": text, "max_tokens": 1, "logprobs": 100}).encode()
            with urlopen(Request(f"{url}/completions", body, {"Content-Type": "application/json"})) as reply:
                reply.read()

    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        list(pool.map(ask, sorted(prompts)))


def report(url: str, model: str, limit: int, folder: Path) -> None:
    options = {"model": model, "task": "general_knowledge", "endpoint": url, "limit": limit}
    flags = [each for key, value in options.items() for each in (f"--{key}", value)]
    shell = command_lap("eval", *flags, "--out", folder / "shell")
    python = timed(lambda: lab.evaluate(**options, out=folder / "python"))
    scored = lab.Predictions.load(folder / "python" / python.result.rows[0]["predictions"])
    bare = timed(lambda: bare_requests(url, model, scored.table["prompt"].to_pylist()))
    print(f"| {limit} | {' | '.join(f'{lap.seconds:.1f} s' for lap in (bare, shell, python))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoint")
    parser.add_argument("model", help="the name under which the server has it")
    parser.add_argument("--limits", type=int, nargs="+", default=[20, 300], help="of general_knowledge")
    given = parser.parse_args()
    print(f"| Questions | Bare requests | Command line | Python |\n| ---: |{' ---: |' * 3}")
    for limit in given.limits:
        with tempfile.TemporaryDirectory() as folder:
            report(given.endpoint, given.model, limit, Path(folder))


if __name__ == "__main__":
    main()
