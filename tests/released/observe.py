"""What the recorder and the tests both look at. It uses public names only, so that any release can run it."""

import hashlib
import json
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nibblemoe as nm
from nibblemoe.cli import main

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/interface.json"))
FIXTURES = HERE.parent / "fixtures" / "models"
TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5]])


def read(release, name):
    path = HERE / release / name
    return json.loads(path.read_text()) if path.suffix == ".json" else torch.load(path, weights_only=False)


def attributes(thing, names):
    """Their values, as plain data."""
    return {name: _plain(getattr(thing, name)) for name in names}


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return type(value).__name__ if isinstance(value, torch.nn.Module) else value


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def op_call(layer, call):
    """The op that a graph of `layer` holds, its arguments, and where among them the layer's text is."""
    with _Calls() as mode:
        layer(*call)
    ((op, arguments),) = [(op, arguments) for op, arguments in mode.calls if op.namespace == "nibblemoe"]
    return op, list(arguments), [each.name for each in op._schema.arguments].index("layer")


def layout(state):
    """A state dict without its values."""
    return {key: f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" for key, value in state.items()}


def tensor_digests(state):
    return {key: _digest(value.reshape(-1).view(torch.uint8).numpy().tobytes()) for key, value in state.items()}


def file_digests(folder):
    """Of the weights and of the settings that declare their dialect, less the version of their writer."""
    contents = {path.name: path.read_bytes() for path in sorted(folder.glob("*.safetensors"))}
    settings = {"config.json": json.loads((folder / "config.json").read_text())["quantization_config"]}
    settings |= {path.name: json.loads(path.read_text()) for path in folder.glob("hf_quant_config.json")}
    for name, fields in settings.items():
        fields.get("producer", {}).pop("version", None)
        contents[name] = json.dumps(fields, sort_keys=True).encode()
    return {name: _digest(content) for name, content in contents.items()}


def _digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def saved_digests(model, folder):
    model.save_pretrained(folder)
    return file_digests(folder)


def quantize(source, destination, options):
    """`nibblemoe quantize`, on the CPU."""
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        try:
            main(["quantize", str(source), str(destination), "--device", "cpu", *options.split()])
        except SystemExit as end:
            if end.code:
                raise RuntimeError(errors.getvalue()) from None


def logits(model):
    """Of several tokens and then of one, which takes other kernels."""
    return torch.cat([model(input_ids=tokens, use_cache=False).logits[0] for tokens in (TOKENS, TOKENS[:, :1])])


def fixture_facts(name, folder):
    model = nm.load_model(FIXTURES / name)
    return {"state": layout(model.state_dict()), "saved": saved_digests(model, folder)}
