"""A checkpoint is whole or absent, and a folder loses nothing."""

import errno
import json
import os
import random
import shutil
import subprocess

import pytest
import torch
from runs import linear, peek, save_steps
from support import BACKEND

import compmodel as cm
from compmodel import cli
from compmodel.checkpoints import locks


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".compmodel-lock")


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def test_any_flipped_bit_or_lost_file_falls_back_to_the_checkpoint_before(tmp_path):
    older, newer = save_steps(tmp_path, [1, 2])
    draw = random.Random(0)
    for file in sorted(newer.iterdir()):
        data = file.read_bytes()
        # Between its strings, a flipped bit may leave the manifest's meaning as it was.
        bits = [bit for bit in range(8 * len(data)) if not data[bit // 8 :][:1].isspace()]
        for damage in [None, b"", data[:-2], *draw.sample(bits, 12)]:
            if damage is None:
                file.unlink()
            elif isinstance(damage, bytes):
                file.write_bytes(damage)
            else:
                flip(file, damage)
            with pytest.warns(RuntimeWarning, match=f"{newer} is damaged: {file.name}"):
                assert peek(tmp_path) == (1, older)
            file.write_bytes(data)
    assert peek(tmp_path) == (2, newer)


def test_a_damaged_checkpoint_is_neither_written_over_nor_counted(tmp_path):
    _, second, third = save_steps(tmp_path, [1, 2, 3])
    flip(third / "replicated.safetensors", 5000)
    with pytest.warns(RuntimeWarning):
        save_steps(tmp_path, [4], keep=2)
    assert names(tmp_path) == [second.name, third.name, "checkpoint-000004"]


@pytest.mark.parametrize("damage", ["manifest.json", "*.safetensors", "*"])
def test_a_folder_whose_checkpoints_all_fail_is_an_error(tmp_path, damage):
    for checkpoint in save_steps(tmp_path, [1, 2]):
        for file in checkpoint.glob(damage):
            file.unlink()
    for read in (peek, cm.load_checkpoint):
        with pytest.raises(cm.CheckpointError, match=r"(?s)no checkpoint in .* is whole.*000002: .*missing.*000001: "):
            read(tmp_path)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (lambda: {"model": linear(width=3), "step": 0}, r"model.weight was .* \(2, 2\), and is .* \(2, 3\) here"),
        (lambda: {"model": linear().double(), "step": 0}, "torch.float32 .* torch.float64"),
        (lambda: {"model": torch.nn.Sequential(linear()), "step": 0}, "it lacks '0.weight', '0.bias'"),
        (lambda: {"model": torch.nn.Linear(2, 2, False), "step": 0}, "(?s)model refuses its state.*bias"),
        (lambda: {"model": linear()}, "the program lacks 'step'"),
        (lambda: {"model": linear(), "step": 0, "more": 0}, "it lacks 'more'"),
        (lambda: {"model": None, "step": 0}, "model was an object with load_state_dict"),
        (lambda: {"model": linear(), "step": linear()}, "step was a int, and is a torch.nn.modules.linear.Linear"),
    ],
)
def test_another_programs_checkpoint_is_an_error_that_names_the_difference(tmp_path, members, cause):
    save_steps(tmp_path, [1])
    with pytest.raises(cm.CheckpointError, match=cause):
        cm.State(members(), tmp_path)
    assert peek(tmp_path)[0] == 1 and names(tmp_path) == ["checkpoint-000001"]


def test_only_our_own_files_are_removed(tmp_path):
    theirs = ["notes.txt", "checkpoint-500/model.safetensors", "checkpoint-000007/manifest.json", "checkpoint-000007/x"]
    theirs += [".compmodel-partial-mine/x", "checkpoint-000009", "checkpoint-000010/config.json"]
    for name in theirs[:-1]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    (first,) = save_steps(tmp_path, [1])
    (first / "config.json").write_text("{}")
    shutil.copytree(first, tmp_path / "best")
    (tmp_path / "checkpoint-000001").symlink_to("best")
    save_steps(tmp_path, [2, 3, 4], keep=2)
    assert all((tmp_path / name).read_text() == "{}" for name in theirs)
    assert names(first) == ["config.json"] and cm.load_checkpoint(tmp_path / "checkpoint-000001")["step"] == 1
    assert [name for name in names(tmp_path) if first.name < name < "checkpoint-1"] == [
        "checkpoint-000012",
        "checkpoint-000013",
    ]


def test_a_second_state_in_a_folder_is_refused_until_the_first_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.05)
    refusal = pytest.raises(cm.CheckpointError, match=f"in use by another State, of process {os.getpid()} on ")
    with cm.State({"model": linear(3), "step": 3}, tmp_path), refusal:
        peek(tmp_path)
    assert peek(tmp_path)[0] == 3


def test_where_locks_do_not_reach_the_job_that_was_there_first_writes_no_more(tmp_path, monkeypatch, caplog):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_locks)
    first = cm.State({"model": linear(1), "step": 1}, tmp_path)
    save_steps(tmp_path, [2])
    with pytest.raises(cm.CheckpointError, match="another job has taken"):
        first.close()
    assert peek(tmp_path)[0] == 2 and "has no locks" in caplog.text


def test_a_folder_is_found_as_people_type_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with cm.State({"model": linear(1), "step": 1}, "my runs/é [1]/"):
        monkeypatch.chdir("/")
    step, path = peek("~/my runs/é [1]")
    assert step == 1
    with pytest.raises(cm.CheckpointError, match="is one checkpoint. Pass the folder"):
        peek(path)


def test_files_are_on_the_disk_before_their_names_and_those_before_any_removal(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), events.append(os.fstat(file).st_ino)))
    monkeypatch.setattr(os, "rename", lambda old, new: (rename(old, new), events.extend([f"from {old}", f"to {new}"])))
    (path,) = save_steps(tmp_path, [2], keep=1)
    published, removed = events.index(f"to {path}"), events.index(f"from {tmp_path / 'checkpoint-000001'}")
    assert {found.stat().st_ino for found in (path, *path.iterdir())} <= set(events[:published])
    assert tmp_path.stat().st_ino in events[published:removed]


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", tmp_path], check=False).returncode:
        pytest.skip("a file system cannot be mounted here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_raises_on_every_rank_and_loses_nothing(rank_pools, small_disk):
    def body():
        def fails(function):
            with pytest.raises(OSError) as caught:
                function()
            assert caught.value.errno == errno.ENOSPC and str(small_disk) in str(caught.value)

        def commit_until_it_raises():
            while True:
                state.commit()

        with cm.State({"weights": torch.ones(400_000)}, small_disk, keep=1) as state:
            first = state.save()
            state["weights"] += 1
            fails(state.save)
            fails(state.save(async_op=True).result)
            fails(commit_until_it_raises)
            cm.barrier()
            assert names(small_disk) == [first.name] and (cm.load_checkpoint(first)["weights"] == 1).all()
            state.restore()
            state["weights"] = state["weights"][:10]
        assert cm.load_checkpoint(small_disk)["weights"].tolist() == [2] * 10

    (ranks := rank_pools(2, BACKEND)).restart(timeout=60)
    ranks.run(body)


def test_the_command_lists_and_verifies(tmp_path, capsys):
    assert cli.main(["checkpoints", str(tmp_path)]) == cli.main(["checkpoints", str(tmp_path / "none")]) == 1
    assert "has no checkpoint" in (text := capsys.readouterr().err) and "is not a folder" in text
    older, newer = save_steps(tmp_path, [10, 20])
    assert cli.main(["checkpoints", str(tmp_path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [(row[0], *row[-2:]) for row in rows] == [(newer.name, "step=20", "whole"), (older.name, "step=10", "whole")]
    flip(newer / "own-0.safetensors", 9000)
    assert cli.main(["checkpoints", "--json", str(tmp_path)]) == 1
    assert [row["fault"] for row in json.loads(capsys.readouterr().out)] == [
        "own-0.safetensors does not match its checksum",
        None,
    ]
    assert cli.main(["checkpoints", str(older)]) == 0


def test_a_members_name_cannot_drive_the_terminal(tmp_path, capsys):
    cm.State({"\x1b[2J": 1}, tmp_path).close()
    cli.main(["checkpoints", str(tmp_path)])
    assert r"\x1b[2J=1" in capsys.readouterr().out
