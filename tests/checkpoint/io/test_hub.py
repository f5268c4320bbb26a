"""Hub ids, through the real client and a stand-in for the hub on the loopback interface."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import nibblemoe as nm
from nibblemoe.checkpoint.io import open_source, open_tensors
from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.builders import INDEX, MODELS, assert_reproduces

REPO, COMMIT, MODEL = "someone/small-moe", "c0ffee" + "0" * 34, "modelopt_nvfp4_qwen3_moe"
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.files
        self.server.keys.append(self.headers.get("Authorization"))
        for part, status in self.server.failures.items():
            if part in self.path:
                return self.reply(status, b"") if status else None
        if self.path.startswith(f"/api/models/{REPO}/tree/{COMMIT}"):
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.reply(200, json.dumps(listing).encode())
        match = re.fullmatch(f"/{REPO}/resolve/([^/]+)/(.+)", self.path)
        if not match:
            return self.reply(404, b"", "RepoNotFound")
        if match[1] not in (self.server.branch, COMMIT):
            return self.reply(404, b"", "RevisionNotFound")
        if match[2] not in files:
            return self.reply(404, b"", "EntryNotFound")
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, files[match[2]][int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            self.server.downloaded.append(match[2])
        return self.reply(200, files[match[2]])

    do_HEAD = do_GET

    def reply(self, status, body, error=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in (MODELS / MODEL).iterdir()}
        server.branch, server.downloaded, server.failures, server.keys = "main", [], {}, []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.list_repo_files.__self__, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None, time=time.time))
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def test_only_the_shards_of_the_layer_are_downloaded(hub):
    assert_reproduces(REPO, MODEL)
    assert sorted(hub.downloaded) == ["config.json", *SHARDS[:2], INDEX]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_cached_layer_loads_offline(hub, indexed, monkeypatch):
    if not indexed:
        del hub.files[INDEX]
    assert_reproduces(REPO, MODEL)
    assert "expected.safetensors" not in hub.downloaded
    hub.files.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_reproduces(REPO, MODEL)
    if indexed:
        with pytest.raises(nm.CheckpointError, match=f"{REPO}/{SHARDS[2]}: cannot be downloaded"):
            nm.load_experts(REPO, 1)


def test_every_file_comes_from_the_revision(hub):
    hub.branch = "v2"
    assert_reproduces(REPO, MODEL, revision="v2")
    with pytest.raises(nm.CheckpointError, match="Revision Not Found"):
        nm.load_experts(REPO, 0)


def test_an_unknown_repository(hub):
    with pytest.raises(nm.CheckpointError, match="someone/absent: there is no such folder, and the hub") as caught:
        nm.load_experts("someone/absent", 0)
    assert "\n" not in str(caught.value)


def test_a_shard_that_the_hub_lacks(hub):
    del hub.files[SHARDS[0]]
    with pytest.raises(nm.CheckpointError, match=f"{REPO}/{SHARDS[0]}: model.layers.0.*the file is missing"):
        nm.load_experts(REPO, 0)
    (problem,) = inspect_checkpoint(REPO).problems
    assert problem.startswith(f"{REPO}/{SHARDS[0]}: cannot fetch its header")


def test_a_folder_wins_over_a_hub_id(hub, monkeypatch):
    monkeypatch.chdir(MODELS.parent)
    assert_reproduces(f"models/{MODEL}", MODEL)
    assert hub.downloaded == []


def test_inspect_fetches_only_headers_unless_asked(hub):
    def layers(**keywords):
        report = inspect_checkpoint(REPO, **keywords)
        assert report.problems == []
        return [(layer.format, layer.experts, layer.scales_checked) for layer in report.layers]

    assert layers() == [("nvfp4", 8, False)] * 2
    assert sorted(hub.downloaded) == ["config.json", INDEX]
    assert layers(download=True) == [("nvfp4", 8, True)] * 2
    assert layers() == [("nvfp4", 8, True)] * 2


@pytest.mark.parametrize("status", [503, 429, 500, 403, 401, None], ids=lambda status: str(status or "hangs up"))
@pytest.mark.parametrize("file", [INDEX, "generation_config.json"])
def test_only_a_404_is_a_missing_file(hub, file, status):
    hub.files["generation_config.json"] = b"{}"
    source, hub.failures = open_source(REPO), {file: status}
    with pytest.raises(nm.CheckpointError, match=f"{REPO}/{file}: cannot be downloaded: .*{status or ''}"):
        source.read_json(file)
    hub.failures = {file: 404}
    assert source.read_json(file) is None


def test_a_listing_that_fails_is_not_taken_from_the_cache(hub):
    assert_reproduces(REPO, MODEL)
    hub.failures = {"/tree/": 503}
    with pytest.raises(nm.CheckpointError, match=r"cannot list its files: .*503"):
        open_source(REPO).files()


@pytest.mark.parametrize("status", [503, None], ids=["503", "out of reach"])
def test_a_cached_layer_loads_while_the_hub_is_down(hub, status):
    assert_reproduces(REPO, MODEL)
    hub.failures = {"/": status}
    if status is None:
        hub.shutdown()
        hub.server_close()
    assert_reproduces(REPO, MODEL)


def test_a_repository_in_mistrals_form(hub, monkeypatch):
    names = {name: name.replace("model", "consolidated").replace("config", "params") for name in hub.files}
    hub.files = {names[name]: data for name, data in hub.files.items()}
    hub.files[names[INDEX]] = hub.files[names[INDEX]].replace(b"model-", b"consolidated-")
    hub.failures = {"config.json": 503}
    with pytest.raises(nm.CheckpointError, match=r"no config\.json for it: .*503"):
        open_source(REPO)
    hub.failures = {}
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        source = open_source(REPO)
        assert source.config_file == "params.json"
        assert set(open_tensors(source).file_of.values()) == {names[shard] for shard in SHARDS}


def test_one_file_beside_the_shards_on_the_hub(hub, caplog):
    hub.files["model.safetensors"] = hub.files[SHARDS[0]]
    assert_reproduces(REPO, MODEL)
    assert "holds both model.safetensors and the shards" in caplog.text
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize("split", [0, 20])
def test_a_gguf_file(hub, split, tmp_path, monkeypatch):
    from tests.checkpoint.gguf_files import editing

    with editing("gpt_oss", tmp_path, split_max_tensors=split) as copy:
        pass
    hub.files = {f"fp4/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    name, expected = f"{REPO}/fp4/{copy.path.name}", nm.load_experts(copy.path, 0).state_dict()
    monkeypatch.setattr("nibblemoe.checkpoint.io.hub._BEGINNING", 12000)
    report = inspect_checkpoint(name)
    assert (report.problems, hub.downloaded) == ([], [])
    assert [(layer.format, layer.scales_checked) for layer in report.layers] == [("mxfp4", False)] * 2
    with pytest.raises(nm.CheckpointError, match=r"owner/name/file\.gguf"):
        nm.load_experts(REPO, 0)
    with pytest.raises(nm.CheckpointError, match=r"absent\.gguf: there is no such file, and the hub gave none: 404"):
        nm.load_experts(f"{REPO}/absent.gguf", 0)
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        torch.testing.assert_close(nm.load_experts(name, 0).state_dict(), expected, rtol=0, atol=0)
    assert sorted(hub.downloaded) == sorted(hub.files)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_subfolder_with_a_token_and_a_cache_of_its_own(hub, indexed, tmp_path):
    pytest.importorskip("transformers")
    hub.files = {f"a/b/{name}": data for name, data in hub.files.items() if indexed or name != INDEX}
    hub.files["model.safetensors"] = b"another model's"
    where = {"subfolder": "a/b", "cache_dir": tmp_path / "own"}
    with pytest.raises(nm.CheckpointError, match=r"no a/b/config\.json"):
        nm.load_model(REPO, local_files_only=True, **where)
    assert hub.keys == []
    wanted = nm.load_model(REPO, token="made-up", **where).state_dict()
    assert set(hub.keys) == {"Bearer made-up"}
    hub.keys.clear()
    torch.testing.assert_close(nm.load_model(REPO, local_files_only=True, **where).state_dict(), wanted, rtol=0, atol=0)
    assert hub.keys == []
    assert not (tmp_path / "cache").exists()
