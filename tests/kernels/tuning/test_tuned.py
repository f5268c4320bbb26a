import codecs
import json
from dataclasses import replace
from itertools import cycle

import pytest

from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import tuned
from nibblemoe.kernels.tuning.device import GPUS, H100
from tests.kernels.tuning.test_fp4 import layer_of, random_layers

LAYER, CARD = layer_of(128, 2048, 768), "NVIDIA GeForce RTX 4090"
WIDE = rules.mma(64, True, H100)
TABLE = {tuned.key_of(LAYER, 8): {64: repr(WIDE), 128: None, 4096: repr(WIDE)}}


def chosen(tokens, layer=LAYER, top_k=8, table=TABLE):
    return rules.experts(layer, tokens, top_k, replace(H100, tuned=table), False)


@pytest.mark.parametrize(("tokens", "taken"), [(42, False), (43, True), (90, True), (91, False), (6000, True)])
def test_a_call_takes_the_nearest_entry(tokens, taken):
    assert chosen(tokens) == (WIDE if taken else rules.experts(LAYER, tokens, 8, H100, False))


def test_other_layers_keep_their_rules():
    for layer, top_k in (replace(LAYER, inner=512), 8), (LAYER, 6), (replace(LAYER, batch_invariant=True), 8):
        assert chosen(64, layer, top_k) == rules.experts(layer, 64, top_k, H100, False)


def test_a_file_changes_neither_the_precision_nor_the_tiles_that_can_run():
    fp8 = replace(LAYER, precision="w4a8")
    assert chosen(800, fp8, table={tuned.key_of(fp8, 8): {600: repr(WIDE)}}).fp8
    assert chosen(64, table={tuned.key_of(LAYER, 8): {64: repr(replace(WIDE, stages=9))}}) == rules.NARROW_WGMMA


def test_warmup_meets_the_tuned_plans():
    assert rules.largest_threshold(LAYER, 8, replace(H100, tuned=TABLE)) > 1.5 * 4096


def test_candidates_are_few_and_begin_with_the_rules_own():
    for (layer, top_k), gpu in zip(random_layers(60), cycle(GPUS.values()), strict=False):
        for tokens in 1, 9, 150, 3000:
            found = rules.candidates(layer, tokens, top_k, gpu, False)
            assert found[0] == rules.experts(layer, tokens, top_k, gpu, False)
            assert len(found) == 1 if layer.batch_invariant else len(found) <= 12


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuned.FOLDER_VARIABLE, str(tmp_path))
    assert tuned.path_for(CARD) == tmp_path / "nvidia-geforce-rtx-4090.json"
    return tuned.path_for(CARD)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(encoding, file, caplog):
    assert tuned.load(CARD) == {}
    file.write_text(tuned.to_text(TABLE), encoding, newline="\r\n")
    assert (tuned.load(CARD), caplog.text) == (TABLE, "")


@pytest.mark.parametrize(
    "text",
    [
        b"", codecs.BOM_UTF8 + b"\xff", b"[]", b"{}", tuned.to_text(TABLE).encode()[:-9], {"format": 99, "layers": {}},
        *({"format": 1, "layers": {"a": each}} for each in ([], {"x": None}, {"0": None}, {"1": 3})),
    ],
)  # fmt: skip
def test_a_bad_file_is_named_and_left_out(text, file, caplog):
    file.write_bytes(text if isinstance(text, bytes) else json.dumps(text).encode())
    assert tuned.load(CARD) == {}
    assert f"the tuned plans are not used: {file}: " in caplog.text
