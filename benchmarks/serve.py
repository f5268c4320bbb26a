"""One stream from `nibblemoe serve`, read by the `openai` client, against `model.generate` on the same checkpoint.

The two take turns. Each rate is the new tokens over the whole call, with the prompt and, for the server, HTTP.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import openai

from nibblemoe.cli.models import ModelOptions, Subject
from nibblemoe.cli.options import device_name

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MESSAGES = [{"role": "user", "content": "Tell the history of the printing press, at length."}]
TARGET = 0.85

Contender = Callable[[], tuple[str, int]]  # gives its text and the number of its tokens


@contextmanager
def serving(model: str, device: str) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "nibblemoe", "serve", model, "--device", device, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.match(r"Serving .* at (\S+)", line):
                    direct = openai.DefaultHttpxClient(trust_env=False)
                    yield openai.OpenAI(base_url=found[1], api_key="none", http_client=direct)
                    return
            sys.exit("the server did not start")
        finally:
            process.terminate()


def rate(contender: Contender) -> float:
    start = time.perf_counter()
    _, tokens = contender()
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE, help="a folder or a hub id; 16-bit experts are quantised")
    parser.add_argument("--device")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    subject = Subject(ModelOptions(arguments.model, arguments.device))
    model, tokenizer = subject.load("w4a16"), subject.tokenizer()

    def generate() -> tuple[str, int]:
        prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt.to(model.device), max_new_tokens=arguments.tokens, do_sample=False)
        tokens = output[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)

    def stream() -> tuple[str, int]:
        settings = {"max_tokens": arguments.tokens, "temperature": 0, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(
            model=arguments.model, messages=MESSAGES, stream=True, **settings
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.completion_tokens

    with serving(arguments.model, str(subject.device)) as client:
        (expected, _), (got, _) = generate(), stream()
        print(f"model.generate: {expected!r}\nserve:          {got!r}\n")
        # A CUDA graph's attention rounds otherwise, so there the texts may part after a while.
        compared = 16 if subject.device.type == "cuda" else None
        if got[:compared] != expected[:compared]:
            sys.exit("the answers differ")
        rounds = [(rate(generate), rate(stream)) for _ in range(arguments.rounds)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    shares = [served / generated for generated, served in rounds]
    print(f"{device_name(subject.device)}: model.generate {theirs:.1f} tokens/s, serve {ours:.1f} tokens/s")
    print(f"serve reaches {statistics.median(shares):.0%}; its rounds {min(shares):.0%} to {max(shares):.0%}")
    if statistics.median(shares) < TARGET:
        sys.exit(f"missed the target of {TARGET:.0%}")


if __name__ == "__main__":
    main()
