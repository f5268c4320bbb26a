"""Fine-tune LoRA adapters on the attention and the packed experts of an FP4 model, and load the result again.

    python examples/finetune.py granite-nvfp4 granite-lora

The text is Python's own help, of which a part is held out. It runs on the GPU if there is one.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

import nibblemoe as nm

LORA = LoraConfig(
    r=8,
    lora_alpha=16,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
)
HELD_OUT, BATCH = ("objects", "execmodel", "exceptions"), 2
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def windows(tokenizer, names, length):
    """Some topics repeat others, so each paragraph counts once, and one that is held out only there."""
    paragraphs = dict.fromkeys(each for name in names for each in topics[name].split("\n\n"))
    banned = "" if names == HELD_OUT else " ".join(topics[name] for name in HELD_OUT)
    ids = tokenizer("\n\n".join(each for each in paragraphs if each not in banned), verbose=False).input_ids
    rows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def finetune(model, config, tokenizer, steps, length):
    """The PeftModel, and its held-out loss before and after."""
    set_seed(0)
    model = get_peft_model(model, config)
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch, max_steps=steps, learning_rate=1e-3, per_device_train_batch_size=BATCH, save_strategy="no",
            logging_steps=4, prediction_loss_only=True, report_to="none", dataloader_pin_memory=False,
        )  # fmt: skip
        train, held_out = windows(tokenizer, tuple(topics), length), windows(tokenizer, HELD_OUT, length)[:8]
        trainer = Trainer(model, settings, train_dataset=train, eval_dataset=held_out)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        return model, before, trainer.evaluate()["eval_loss"]


def parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="an FP4 checkpoint")
    parser.add_argument("adapter", type=Path, help="the folder to create")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--length", type=int, default=256, help="of a sequence, in tokens")
    return parser


def main():
    options = parser().parse_args()
    if options.adapter.exists():
        raise SystemExit(f"{options.adapter} exists already")
    tokenizer, base = (
        AutoTokenizer.from_pretrained(options.checkpoint),
        nm.load_model(options.checkpoint, DEVICE, DTYPE),
    )
    model, before, after = finetune(base, nm.prepare_lora(base, LORA), tokenizer, options.steps, options.length)
    model.save_pretrained(options.adapter)
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")

    tokens = windows(tokenizer, HELD_OUT, options.length)[0]["input_ids"][None].to(DEVICE)
    with torch.no_grad():
        trained = model.eval()(tokens).logits
        loaded = nm.load_model(options.checkpoint, DEVICE, DTYPE, adapter=options.adapter)(tokens).logits
    print(f"Loaded again, the logits differ by at most {(loaded - trained).abs().max():.2g}")


if __name__ == "__main__":
    main()
