"""How long calibration takes for each layer of Qwen3-30B-A3B's shape, on the GPU if there is one.

    python -m benchmarks.calibrate [--tokens N] [--layers N] [--experts N]

The weights and the text are random, and the checkpoint is in the page cache. A layer's time is all that passes between
two lines of progress: reading it, running it, rounding it, measuring its error, and saving the results and outputs.
The first also has the start-up of the libraries.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers

import nibblemoe as nm

WORDS = 8192


def write_source(folder: Path, layers: int, experts: int, device: str) -> None:
    config = transformers.Qwen3MoeConfig(vocab_size=WORDS, num_hidden_layers=layers, num_experts=experts, head_dim=128)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.nn.init.normal_(model.get_input_embeddings().weight)  # so that the router tells the tokens apart
    model.save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=128)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        source, text = Path(name, "source"), Path(name, "text.txt")
        write_source(source, options.layers, options.experts, device)
        text.write_text(" ".join(f"w{word}" for word in torch.randint(WORDS, (options.tokens,)).tolist()))
        times = [time.perf_counter()]
        calibration = nm.Calibration(text, tokens=options.tokens, progress=lambda _: times.append(time.perf_counter()))
        report = nm.quantize_checkpoint(source, Path(name, "fp4"), calibration=calibration, device=device).calibration
        written = time.perf_counter() - times[-1]
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {report.tokens} tokens")
    for part, (start, end) in zip(report.parts, itertools.pairwise(times), strict=True):
        print(f"{part.module}: {end - start:.1f} s; error {part.error:.2%}, and {part.nearest_error:.2%} by nearest")
    print(f"Writing the checkpoint: {written:.1f} s")
    if device == "cuda":
        print(f"Most GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    if any(part.error >= part.nearest_error for part in report.parts):
        raise SystemExit("calibration is no better than plain rounding")


if __name__ == "__main__":
    main()
