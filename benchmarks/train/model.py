"""A whole model with random weights. One layer is loaded and then copied, which takes the memory and time of all."""

import copy
import gc
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

import nibblemoe as nm
from benchmarks.checkpoints import CONFIGS, write_checkpoint
from benchmarks.train.timer import seconds

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# Each has the experts' rank, whether the adapters are float32, and `dense`.
RECIPES = {"rank 16": (16, True, None), "rank 16 in bf16": (16, False, None), "for 24 GB": (2, True, "fp8")}
FEW_TOKENS, MORE_TOKENS = 4, 36


@contextmanager
def _one_layer(tiny: bool) -> Iterator[tuple[Path, int]]:
    """Its checkpoint, and how many layers the model is to have."""
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name), "tiny" if tiny else "qwen3-30b", layers=1)
        yield Path(name), 2 if tiny else CONFIGS["qwen3-30b"]["num_hidden_layers"]


def _deepened(model, count: int):
    layers, config = model.model.layers, model.config
    for index in range(1, count):
        layers.append(copy.deepcopy(layers[0], {id(config): config}))
        layers[index].self_attn.layer_idx = index
    config.num_hidden_layers = count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types * count
    return model


def _adapted(model, rank: int = 16, float32: bool = True, **settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=16, lora_alpha=16, rank_pattern=dict.fromkeys(EXPERTS, rank), alpha_pattern=dict.fromkeys(EXPERTS, rank),
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], target_parameters=EXPERTS, **settings,
    )  # fmt: skip
    with model.device:
        return get_peft_model(model, nm.prepare_lora(model, config), autocast_adapter_dtype=float32)


def step(device: torch.device, tiny: bool) -> Iterator[str]:
    with _one_layer(tiny) as (folder, layers):
        for name, (rank, float32, dense) in RECIPES.items():
            gc.collect()
            model = _adapted(_deepened(nm.load_model(folder, device, dense=dense), layers), rank, float32)
            yield f"step, {name}: {_train(model, 16 if tiny else 2048)}"
            del model


def _train(model, length: int) -> str:
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    trained, losses = [each for each in model.parameters() if each.requires_grad], []
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0)).to(
        model.device
    )

    def run() -> None:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    time = seconds(run, 2)
    if not 0 < abs(losses[-1] - losses[0]) < math.inf:
        raise SystemExit(f"the steps do not train: the losses are {losses}")
    peak = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB allocated" if tokens.is_cuda else ""
    count = sum(each.numel() for each in trained) / 1e6
    return f"{length} tokens in {time:.2f} s{peak}; {count:.0f}M trained; loss {losses[0]:.3f} to {losses[-1]:.3f}"


def decode(device: torch.device, tiny: bool) -> Iterator[str]:
    prompt, speeds = torch.arange(8 if tiny else 256, device=device)[None], []

    def generate(model, count: int) -> None:
        model.generate(prompt, do_sample=False, max_new_tokens=count, min_new_tokens=count)

    with _one_layer(tiny) as (folder, layers):
        _adapted(nm.load_model(folder, device), float32=False, init_lora_weights=False).save_pretrained(folder / "lora")
        for name, adapter in ("with an adapter", folder / "lora"), ("without", None):
            gc.collect()
            model = _deepened(nm.load_model(folder, device, adapter=adapter), layers)
            few, more = (
                seconds(partial(generate, model, count), 1 if tiny else 3) for count in (FEW_TOKENS, MORE_TOKENS)
            )
            speeds.append((MORE_TOKENS - FEW_TOKENS) / (more - few))
            yield f"decode {name}: {speeds[-1]:.1f} tokens/s on the {nm.decoding_path(model).name} path"
            del model
    yield f"decode: {speeds[0] / speeds[1]:.0%} of the speed without an adapter"
