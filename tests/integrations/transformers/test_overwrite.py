import copy
import gc
import json
import os
import pickle
import shutil
import signal
import weakref
from unittest import mock

import pytest
import torch
import transformers

import nibblemoe as nm
from nibblemoe.integrations.transformers import overwrite
from tests.checkpoint.builders import INDEX, MODELS, copy_model
from tests.checkpoint.io.test_folder import before_each_call
from tests.integrations.transformers.builders import logits

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
MIXTRAL, SHARDED, SINGLE = "modelopt_nvfp4_mixtral", "ct_nvfp4_qwen3_moe", "modelopt_nvfp4a16_granitemoe"
SAVED = {"config.json", "generation_config.json", "model.safetensors"}


@pytest.fixture(scope="module")
def model():
    return nm.load_model(MODELS / MIXTRAL)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@posix
@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_leaves_the_models_own_folder_as_it_was(room, tmp_path):
    import resource

    folder = copy_model(SHARDED, tmp_path)
    before, model, limits = contents(folder), nm.load_model(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{SHARDED}: was not written: .*File too large"):
            model.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


@posix
@pytest.mark.parametrize(("old", "size"), [(SHARDED, "1GB"), (SINGLE, "150kB")])
def test_at_every_moment_one_of_the_two_models_loads(model, old, size, tmp_path, monkeypatch):
    folder, states = copy_model(old, tmp_path), {}

    def remember(number):
        state = tuple(sorted((path.name, path.exists() and path.read_bytes()) for path in folder.glob("[!.]*")))
        if state not in states:
            states[state] = shutil.copytree(folder, tmp_path / str(number), symlinks=True)

    wanted = [logits(nm.load_model(folder)), logits(model)]
    with monkeypatch.context() as patch:
        before_each_call(patch, remember)
        model.save_pretrained(folder, max_shard_size=size)
    found = [[torch.equal(logits(nm.load_model(state)), each) for each in wanted] for state in states.values()]
    assert found == sorted(found, reverse=True)
    assert {*map(tuple, found)} == {(True, False), (False, True)}


@posix
def test_sigterm_removes_the_unfinished_files_and_then_takes_its_course(model, tmp_path, monkeypatch):
    folder = copy_model(SHARDED, tmp_path)
    before, at_death = contents(folder), []
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", lambda *_, **__: os.kill(os.getpid(), 15))
    monkeypatch.setattr(signal, "raise_signal", lambda n: at_death.append((signal.getsignal(n), contents(folder))))
    inherited = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit):
            model.save_pretrained(folder)
    finally:
        signal.signal(signal.SIGTERM, inherited)
    assert at_death == [(signal.SIG_DFL, before)]


def test_nothing_stale_is_left_and_the_users_files_are_kept(model, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy_model(SINGLE, tmp_path))
    shutil.copy("model.safetensors", "model.backup.safetensors")
    (folder / "tokenizer.json").write_text("{}")
    users = {name: data for name, data in contents(folder).items() if name not in {*SAVED, "hf_quant_config.json"}}
    model.save_pretrained(".", max_shard_size="150kB")
    shards = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    assert set(os.listdir()) == {*users, *shards, INDEX, *SAVED} - {"model.safetensors"}
    model.save_pretrained(save_directory=folder)
    assert set(os.listdir()) == {*users, *SAVED}
    assert contents(folder).items() >= users.items()


def test_shards_under_other_names_are_replaced_too(model, tmp_path):
    folder = copy_model(SHARDED, tmp_path)
    (folder / "model-00002-of-00003.safetensors").rename(folder / "experts.safetensors")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("model-00002-of-00003", "experts"))
    model.save_pretrained(folder)
    assert {path.name for path in folder.glob("*.safetensors")} == {"model.safetensors", "expected.safetensors"}


def test_transformers_arguments_keep_their_meaning(model, tmp_path):
    model.save_pretrained(tmp_path, False)
    assert not os.listdir(tmp_path)
    model.save_pretrained(tmp_path, safe_serialization=True)
    model.save_pretrained(tmp_path, True, None, False, "150kB", "small")
    assert "model.safetensors.index.small.json" in os.listdir(tmp_path)
    model.save_pretrained(str(tmp_path), variant="small")
    assert set(os.listdir(tmp_path)) == {*SAVED, "model.small.safetensors"}
    with pytest.raises(OSError, match=r"config\.json: was not written"):
        model.save_pretrained(tmp_path / "config.json")


def test_a_push_sends_the_save_alone_and_a_failed_one_leaves_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr(overwrite, "HfApi", mock.create_autospec(overwrite.HfApi))
    monkeypatch.setattr(overwrite, "create_and_tag_model_card", lambda *_, **__: "card")
    hub, folder = overwrite.HfApi.return_value, copy_model(MIXTRAL, tmp_path)
    hub.create_commit.side_effect = ConnectionError
    with pytest.raises(ConnectionError):
        model.save_pretrained(folder, push_to_hub=True, private=True, max_shard_size="1GB")
    hub.create_repo.assert_called_once_with(MIXTRAL, exist_ok=True, private=True)
    assert {file.path_in_repo for file in hub.create_commit.call_args.args[1]} == {*SAVED, "README.md"}
    assert set(os.listdir(folder)) == {*SAVED, "expected.safetensors"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_itself_in_the_same_way_and_is_freed_at_once(model, duplicate, tmp_path):
    other, folder = duplicate(model), copy_model(SHARDED, tmp_path)
    other.lm_head.weight.neg_()
    other.save_pretrained(folder)
    assert not (folder / INDEX).exists()
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["MixtralForCausalLM"]
    assert torch.equal(logits(nm.load_model(folder)), -logits(model))
    gc.disable()
    try:
        other = weakref.ref(duplicate(model))
        assert other() is None
    finally:
        gc.enable()
