import shutil
from types import SimpleNamespace

import pytest
import torch

from nibblemoe.checkpoint.export import quantize_checkpoint
from tests.checkpoint.builders import editing_json

TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model whose words are w0, w1 and so on: in float32 as `original`, and in NVFP4 as `quantized`."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = ["<s>", "</s>", "<unk>", "system", "user", "assistant", *(f"w{number}" for number in range(90))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=TEMPLATE
    )
    config = transformers.MixtralConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        initializer_range=0.15,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    model, folder = transformers.MixtralForCausalLM(config).eval(), tmp_path_factory.mktemp("tiny")
    model.save_pretrained(folder / "original")
    tokenizer.save_pretrained(folder / "original")
    quantize_checkpoint(folder / "original", folder / "quantized")
    return SimpleNamespace(
        model=model, tokenizer=tokenizer, original=folder / "original", quantized=folder / "quantized"
    )


@pytest.fixture
def short(tiny, tmp_path):
    """The quantised model, with 12 positions."""
    folder = shutil.copytree(tiny.quantized, tmp_path / "short")
    with editing_json(folder / "config.json") as config:
        config["max_position_embeddings"] = 12
    return folder
