"""What is written, on sources built here: names, values, shards, the other files, and memory."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import nibblemoe as nm
from nibblemoe.checkpoint.declare import wildcards
from nibblemoe.checkpoint.export import quantize_checkpoint, steps
from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.builders import INDEX, NUMBERED, assert_computes, config_for, per_expert, random_stacks, write
from tests.memory import peak_growth

formats = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
dialects = pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
LAYER = "model.layers.0"


def plain_source(folder, stacks=None, extra=(), shards=1):
    stacks = stacks or random_stacks()
    return write(folder, per_expert(stacks, lambda w: {"weight": w}) | dict(extra), config_for(stacks), shards)


def tensors_of(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def rounded_together(stacks, format, method="nearest"):
    """Gate and up under one global scale."""
    both = nm.quantize(torch.cat([stacks["gate"], stacks["up"]], 1), format, method=method)
    halves = zip(both.codes.chunk(2, 1), both.scales.chunk(2, 1), strict=True)
    gate, up = (nm.Fp4Tensor(codes, scales, both.global_scale) for codes, scales in halves)
    return {"gate": gate, "up": up, "down": nm.quantize(stacks["down"], format, method=method)}


@formats
@dialects
@pytest.mark.parametrize("method", ["nearest", "search"])
def test_gate_and_up_share_a_scale_across_shards(format, dialect, method, device, tmp_path):
    stacks = random_stacks(experts=4)
    source = plain_source(tmp_path / "source", stacks, shards=5)
    summary = quantize_checkpoint(source, tmp_path / "out", format, dialect=dialect, method=method, device=device)
    assert_computes(nm.load_experts(tmp_path / "out", 0), rounded_together(stacks, format, method))
    assert inspect_checkpoint(tmp_path / "out").problems == []
    index, tensors = json.loads((tmp_path / "out" / INDEX).read_text()), tensors_of(tmp_path / "out")
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == summary.bytes == sum(tensor.nbytes for tensor in tensors.values())


@formats
@dialects
@pytest.mark.parametrize(
    ("model_type", "inner_key", "names", "transposed"),
    [
        ("granitemoe", "intermediate_size", "block_sparse_moe.{}put_linear.weight", False),
        ("qwen3_5_moe", "moe_intermediate_size", "mlp.experts.{}_proj", False),
        ("qwen3_vl_moe", "moe_intermediate_size", "mlp.experts.{}_proj", True),
    ],
)
def test_fused_experts_are_taken_apart(format, dialect, model_type, inner_key, names, transposed, tmp_path):
    stacks = random_stacks(inner=96)
    words = ("in", "out") if model_type == "granitemoe" else ("gate_up", "down")
    fused = zip(words, (torch.cat([stacks["gate"], stacks["up"]], 1), stacks["down"]), strict=True)
    tensors = {f"{LAYER}.{names.format(word)}": w.mT if transposed else w for word, w in fused}
    source = write(tmp_path / "source", tensors, config_for(stacks, model_type, inner_key), shards=2)
    quantize_checkpoint(source, tmp_path / "out", format, dialect=dialect)
    assert f"{LAYER}.{names.partition('.')[0]}.experts.2.up_proj.weight_scale" in tensors_of(tmp_path / "out")
    assert_computes(nm.load_experts(tmp_path / "out", 0), rounded_together(stacks, format))


@formats
def test_the_decompressor_of_compressed_tensors_gets_our_values(format, tmp_path):
    compressed = pytest.importorskip("compressed_tensors")
    stacks = random_stacks()
    source = plain_source(tmp_path / "source", stacks)
    quantize_checkpoint(source, tmp_path / "out", format, dialect="compressed-tensors", method="search")
    settings = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    scheme = compressed.QuantizationConfig.model_validate(settings).config_groups["group_0"]
    compressor, tensors = (
        compressed.BaseCompressor.get_value_from_registry(settings["format"]),
        tensors_of(tmp_path / "out"),
    )
    for role, weights in rounded_together(stacks, format, "search").items():
        for expert, ours in enumerate(weights.dequantize()):
            module = f"{LAYER}.mlp.experts.{expert}.{role}_proj."
            fields = {name.removeprefix(module): tensors[name] for name in tensors if name.startswith(module)}
            theirs = compressor.decompress(fields, scheme)["weight"]
            # It answers in bfloat16, which holds MXFP4 exactly and NVFP4 to within two roundings.
            torch.testing.assert_close(theirs.float(), ours, rtol=2**-7 if format == "nvfp4" else 0, atol=0)


def test_every_other_tensor_is_copied_byte_for_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_COPY_BYTES", 100)
    others = {
        "model.embed_tokens.weight": torch.randn(7, 64).half(),
        f"{LAYER}.mlp.gate.tid2eid": torch.arange(21).view(7, 3),
        f"{LAYER}.self_attn.q_proj.weight": torch.randn(64, 64).bfloat16(),
        "mtp.layers.0.mlp.experts.down_proj": torch.randn(3, 64, 32).bfloat16(),
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(0.5, dtype=torch.float64),
        "nothing": torch.empty(0, 4),
    }
    quantize_checkpoint(plain_source(tmp_path / "source", extra=others), tmp_path / "out")
    tensors = tensors_of(tmp_path / "out")
    torch.testing.assert_close({name: tensors[name] for name in others}, others, rtol=0, atol=0)
    ignored = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == ["lm_head", "model.embed_tokens", f"{LAYER}.self_attn.q_proj", "mtp.layers.0.mlp.experts"]


def test_dense_modules_that_engines_fuse_share_a_scale(tmp_path):
    names = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.shared_expert.{name}_proj" for name in ("gate", "up")
    ]
    dense = {f"{LAYER}.{name}.weight": torch.full((8, 64), 2688.0 * size) for size, name in enumerate(names, 1)}
    ragged, vision = f"{LAYER}.mlp.shared_expert.down_proj", "model.visual.layers.0.self_attn.q_proj"
    dense |= {f"{ragged}.weight": torch.ones(64, 8), f"{vision}.weight": torch.ones(8, 64)}
    source = plain_source(tmp_path / "source", extra=dense, shards=3)
    summary = quantize_checkpoint(source, tmp_path / "out", attention=True, shared_experts=True)
    tensors = tensors_of(tmp_path / "out")
    assert [tensors[f"{LAYER}.{name}.weight_scale_2"].item() for name in names] == [3, 3, 3, 4, 6, 6]
    assert (summary.dense_modules, summary.kept_modules) == ({"attention": 4, "shared experts": 2}, [ragged])
    assert tensors[f"{ragged}.weight"].dtype == tensors[f"{vision}.weight"].dtype == torch.float32


@dialects
@pytest.mark.parametrize("size", [0, 1e-38])
def test_a_dead_expert_gives_zeros(dialect, size, tmp_path):
    stacks = random_stacks()
    stacks["down"][1] *= size
    quantize_checkpoint(plain_source(tmp_path / "source", stacks), tmp_path / "out", dialect=dialect)
    y = nm.load_experts(tmp_path / "out", 0)(torch.ones(1, 64), torch.tensor([[1]]), torch.ones(1, 1))
    assert torch.equal(y, torch.zeros(1, 64))


def test_the_tokenizer_and_settings_come_along_and_other_weights_do_not(tmp_path):
    source = plain_source(tmp_path / "source")
    wanted = ["tokenizer.json", "tokenizer.model", "merges.txt", "chat_template.jinja", "generation_config.json"]
    wanted += ["LICENSE", "modeling_own.py", "additional_chat_templates/tools.jinja"]
    unwanted = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "original/params.json"]
    for name in wanted + unwanted:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    out = tmp_path / "new" / "out"
    quantize_checkpoint(source, out)
    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert written == {*wanted, "config.json", "hf_quant_config.json", "model.safetensors"}
    assert [(out / name).read_text() for name in wanted] == wanted
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]
    assert config == json.loads((source / "config.json").read_text())


def test_a_wildcard_never_reaches_a_quantised_module():
    kept = [f"layers.{layer}.attn.{name}" for layer in (1, 2, 10) for name in "qk"] + ["layers.10.mlp.gate"]
    patterns = wildcards(kept, ["layers.10.mlp.gate_proj"])
    assert patterns == ["layers.1.attn*", "layers.10.attn*", "layers.10.mlp.gate", "layers.2*"]


def test_memory_does_not_grow_with_the_shards(tmp_path):
    """Two of the shards have 40 MiB, and every gate lies in another shard than its up."""
    stacks = {role: torch.ones(16, 512, 512, dtype=torch.bfloat16) for role in ("gate", "up", "down")}
    head = {"lm_head.weight": torch.ones(4096, 4096, dtype=torch.bfloat16)}
    source = plain_source(
        tmp_path / "source", stacks, extra=head | {"model.embed_tokens.weight": head["lm_head.weight"]}, shards=3
    )
    setup = "from nibblemoe.checkpoint.export import quantize_checkpoint; nibblemoe.quantize(torch.ones(512, 512))"
    assert peak_growth(setup, f"quantize_checkpoint({str(source)!r}, {str(tmp_path / 'out')!r})") < 24 * 2**20


def test_f4_and_unscaled_fp8_are_copied_as_they_are(tmp_path):
    codes = torch.arange(48, dtype=torch.uint8).view(3, 16)
    others = {"codebook.weight": codes.view(torch.float4_e2m1fn_x2), "cast.weight": codes.view(torch.float8_e5m2)}
    quantize_checkpoint(plain_source(tmp_path / "source", extra=others), tmp_path / "out")
    tensors = tensors_of(tmp_path / "out")
    for name, tensor in others.items():
        assert tensors[name].dtype == tensor.dtype
        assert torch.equal(tensors[name].view(torch.uint8), codes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e5m2])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_copied_weight_that_is_not_finite_is_named(dtype, value, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_COPY_BYTES", 16)
    source = plain_source(tmp_path / "source", extra={"model.norm.weight": torch.tensor([1] * 40 + [value]).to(dtype)})
    with pytest.raises(nm.CheckpointError, match=r"model\.norm\.weight: holds NaN or inf"):
        quantize_checkpoint(source, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_source_shard_that_is_saved_again_meanwhile_is_named(at_the_end, tmp_path):
    shard = plain_source(tmp_path / "source", shards=2) / "model-00002-of-00002.safetensors"

    def save_again(done, total):
        if (done == total) == at_the_end:
            save_file({name: each.clone() for name, each in load_file(shard).items()}, shard, {"note": "x" * 99})

    with pytest.raises(nm.CheckpointError, match=f"{shard.name}.*changed"):
        quantize_checkpoint(shard.parent, tmp_path / "out", progress=save_again)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@dialects
@pytest.mark.parametrize(
    ("model_type", "inner_key", "fused", "block", "router"),
    [
        ("minimax_m2", "intermediate_size", False, "block_sparse_moe", "gate"),
        ("minimax_m2", "intermediate_size", True, "mlp", "gate"),
        ("phimoe", "intermediate_size", True, "mlp", "router"),
        ("lfm2_moe", "moe_intermediate_size", True, "feed_forward", "gate"),
    ],
)
def test_numbered_projections_stay_or_come_back(dialect, model_type, inner_key, fused, block, router, tmp_path):
    stacks, prefix = random_stacks(), f"{LAYER}.{block}"
    tensors = per_expert(stacks, lambda w: {"weight": w}, prefix, NUMBERED)
    if fused:
        joined = torch.cat([stacks["gate"], stacks["up"]], 1)
        tensors = {f"{prefix}.experts.gate_up_proj": joined, f"{prefix}.experts.down_proj": stacks["down"]}
    tensors[f"{prefix}.{router}.weight"] = torch.ones(3, 64)
    source = write(tmp_path / "source", tensors, config_for(stacks, model_type, inner_key))
    quantize_checkpoint(source, tmp_path / "out", dialect=dialect)
    published = prefix.replace(".mlp", ".block_sparse_moe")
    modules = {f"{published}.experts.{expert}.w{number}" for expert in range(3) for number in (1, 2, 3)}
    assert {name.rpartition(".")[0] for name in tensors_of(tmp_path / "out")} == {*modules, f"{published}.gate"}
    assert_computes(nm.load_experts(tmp_path / "out", 0), rounded_together(stacks, "nvfp4"))


def test_mistrals_own_layout_stays_its_own(tmp_path):
    stacks = random_stacks()
    tensors = per_expert(stacks, lambda w: {"weight": w}, "layers.0", NUMBERED)
    (source := tmp_path / "source").mkdir()
    save_file({name: each.clone() for name, each in tensors.items()}, source / "consolidated.safetensors")
    params = {"dim": 64, "n_layers": 1, "moe": {"num_experts": 3, "num_experts_per_tok": 2, "expert_hidden_dim": 32}}
    (source / "params.json").write_text(json.dumps(params))
    quantize_checkpoint(source, out := tmp_path / "out", dialect="compressed-tensors")
    assert {path.name for path in out.iterdir()} == {"params.json", "consolidated.safetensors"}
    assert json.loads((out / "params.json").read_text()).items() > params.items()
    assert_computes(nm.load_experts(out, 0), rounded_together(stacks, "nvfp4"))
