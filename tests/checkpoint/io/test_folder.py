"""Replacing a folder's files, stopped before each of its system calls in turn."""

import errno
import itertools
import os
import shutil
import threading

import pytest

from nibblemoe.checkpoint.io.folder import replacing_files

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links")

OLD = {"config.json": "old config", "a.safetensors": "old a", "b.safetensors": "old b"}
NEW = {"config.json": "new config", "a.safetensors": "new a", "c.safetensors": "new c"}
USERS = {"tokenizer.json": "words", "notes/todo.txt": "more"}
CALLS = ["mkdir", "link", "symlink", "replace", "rename", "unlink", "rmdir", "fsync"]


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def plain(root):
    return fill(root / "model", OLD | USERS)


def snapshot(root):
    """As in the hub's cache, and reached through a link."""
    fill(root / "blobs", OLD)
    folder = fill(root / "snapshots" / "commit", USERS)
    for name in OLD:
        (folder / name).symlink_to(f"../../blobs/{name}")
    (root / "model").symlink_to(folder)
    return root / "model"


def seen(folder):
    return {name: (folder / name).read_text() for name in OLD | NEW | USERS if (folder / name).exists()}


def listing(folder):
    return {path.name: os.readlink(path) if path.is_symlink() else None for path in folder.iterdir()}


def replace(folder, files=NEW):
    with replacing_files(folder, lambda new: OLD) as staging:
        for name, text in files.items():
            (staging / name).write_text(text)


def before_each_call(monkeypatch, action):
    """`action` gets the call's number. The calls that it makes itself are not counted."""
    numbers, busy = itertools.count(), threading.Lock()

    def watched(call):
        def run(*arguments, **keywords):
            if busy.acquire(blocking=False):
                try:
                    action(next(numbers))
                finally:
                    busy.release()
            return call(*arguments, **keywords)

        return run

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # which is slow
    for name in CALLS:
        monkeypatch.setattr(os, name, watched(getattr(os, name)))


def states_passed(root, folder, monkeypatch):
    """What SIGKILL would leave at each moment, as copies of `root`."""
    copies = []
    with monkeypatch.context() as patch:
        before_each_call(patch, lambda number: copies.append(shutil.copytree(root, f"{root}-{number}", symlinks=True)))
        replace(folder)
    return [root.with_name(os.path.basename(copy)) / folder.resolve().relative_to(root) for copy in copies]


def refuse(*arguments, **keywords):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("make", [plain, snapshot])
def test_sudden_death_leaves_the_old_files_or_the_new_and_the_next_writer_tidies_up(make, tmp_path, monkeypatch):
    root = tmp_path.resolve() / "root"
    folder = make(root)
    inode = folder.stat().st_ino
    states = states_passed(root, folder, monkeypatch)
    assert [files for files, _ in itertools.groupby(map(seen, states))] == [OLD | USERS, NEW | USERS]
    assert listing(folder) == dict.fromkeys([*NEW, "tokenizer.json", "notes"])
    assert folder.stat().st_ino == inode
    assert make is plain or seen(root / "blobs") == OLD
    for state in states:
        before = seen(state)
        with pytest.raises(ZeroDivisionError), replacing_files(state, os.listdir):
            raise ZeroDivisionError
        assert seen(state) == before
        assert listing(state).keys() == {name.partition("/")[0] for name in before}


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("make", [plain, snapshot])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_an_error_at_any_moment_leaves_one_or_the_other(make, error, links, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "symlink", os.symlink if make is snapshot else refuse)
        monkeypatch.setattr(os, "link", refuse)
    for moment in itertools.count():
        folder, raised = make(tmp_path / str(moment)), []
        before = listing(folder)

        def fail(number, moment=moment, raised=raised):
            if number == moment:
                raised.append(error)
                raise error

        with monkeypatch.context() as patch:
            before_each_call(patch, fail)
            try:
                replace(folder)
            except type(error):
                assert seen(folder) == NEW | USERS or (seen(folder), listing(folder)) == (OLD | USERS, before)
            else:
                assert seen(folder) == NEW | USERS
        if not raised:
            break
    assert moment > 10


def test_without_links_a_mix_has_no_config_and_the_old_files_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "symlink", refuse)
    root = tmp_path.resolve() / "root"
    states = states_passed(root, plain(root), monkeypatch)
    assert seen(root / "model") == NEW | USERS
    mixed = [state for state in states if seen(state) not in (OLD | USERS, NEW | USERS)]
    assert mixed
    for state in mixed:
        assert "config.json" not in seen(state)
        with pytest.raises(ZeroDivisionError), replacing_files(state, os.listdir):
            raise ZeroDivisionError
        assert {path.read_text() for path in state.rglob("*") if path.is_file()} >= {*OLD.values()}


def test_writers_take_turns(tmp_path):
    folder, other = plain(tmp_path), dict.fromkeys(NEW, "other")
    with replacing_files(folder, lambda new: OLD) as staging:
        (second := threading.Thread(target=replace, args=(folder, other))).start()
        second.join(0.2)
        assert seen(folder) == OLD | USERS
        fill(staging, NEW)
    second.join()
    assert seen(folder) == other | USERS


def test_a_folder_is_not_replaced_by_a_file(tmp_path):
    folder = fill(plain(tmp_path), {"c.safetensors/inner": "kept"})
    with pytest.raises(OSError, match=r"was not written: c\.safetensors is a folder"):
        replace(folder)
    assert (folder / "config.json").read_text() == OLD["config.json"]
