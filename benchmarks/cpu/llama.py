"""llama.cpp, as `make llama-cpp` leaves it: its own benchmark, and its logits."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.peers import FOLDER as PEERS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
FOLDER = PEERS / "llama.cpp"
SOURCE, PROGRAMS = FOLDER / f"llama_cpp_python-{VERSION}", FOLDER / "build/bin"
GGUFS = {name: FOLDER / f"granite-{name}.gguf" for name in ("bf16", "experts", "throughout")}  # by what is in Q4_0


def built(name: str) -> Path:
    if not GGUFS[name].exists():
        raise SystemExit(f"{GGUFS[name]} is missing; run `make llama-cpp`")
    return GGUFS[name]


def rates(name: str, new_tokens: int, prompt_tokens: int) -> tuple[float, float]:
    """Tokens a second in decoding and in prefill, each with flash attention on or off, whichever is faster."""
    options = f"-n {new_tokens} -p {prompt_tokens} -r 1 -fa 0,1 -t {torch.get_num_threads()} -o json".split()
    command = [PROGRAMS / "llama-bench", "-m", built(name), *options]
    rows = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return tuple(max(row["avg_ts"] for row in rows if row[kind]) for kind in ("n_gen", "n_prompt"))


def logits(path: Path, windows: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """[T, V] for each window, through the package's own bindings."""
    threads = torch.get_num_threads()
    os.environ["LLAMA_CPP_LIB_PATH"] = str(PROGRAMS)
    sys.path += str(SOURCE), str(SOURCE / "needs")
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=max(map(len, windows)), logits_all=True, n_threads_batch=threads, verbose=False)
    for window in windows:
        model.reset()
        model.eval(window.tolist())
        yield torch.tensor(model.scores[: len(window)])
