import pytest
import torch

import nibblemoe as nm
from nibblemoe.calibration.streamed import StreamedModel
from nibblemoe.calibration.text import FileText
from nibblemoe.checkpoint.io import open_source
from nibblemoe.checkpoint.models.config import ModelConfig


def calibrate(source, dest, text, format="nvfp4", **options):
    """Takes the options of both the calibration and the export."""
    own = {name: options.pop(name) for name in list(options) if name in nm.Calibration.__dataclass_fields__}
    return nm.quantize_checkpoint(source, dest, format, calibration=nm.Calibration(text, **own), **options).calibration


def interrupt(after, *arguments, **options):
    def progress(line):
        if line.startswith(f"Calibrated {after} of"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(*arguments, progress=progress, **options)


def windows_of(source, file, tokenizer, most=32768, seed=0):
    model = StreamedModel(ModelConfig(open_source(source)), torch.device("cpu"))
    return FileText(file, model, tokenizer, 512, most, seed).windows()


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
