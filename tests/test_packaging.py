"""The package as a new user gets it: from a wheel or a git URL, in an empty folder, following the README."""

import os
import re
import shutil
import sys

import pytest
from support import ROOT, run, torchrun, write_script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the package's files as they are now."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("compmodel", "backends"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm source"):
        run(["git", *command.split()], cwd=folder)
    return folder


def install(requirement, target):
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, requirement])
    return {"PYTHONPATH": str(target)}


def test_the_readmes_first_script_runs_from_a_wheel(source, tmp_path):
    # `build` makes the wheel from a source distribution, so that is tested too.
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source])
    env = install(next((tmp_path / "dist").glob("*.whl")), tmp_path / "site")
    script, expected = re.search(
        r"```python\n(.*?)```.*?```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    ).groups()
    where = "\nimport compmodel.backends.native as native; print(cm.__file__, native.__file__)"
    output = run([*torchrun(2), write_script(tmp_path, script + where)], env, cwd=tmp_path)
    assert all(line in output for line in expected.splitlines())
    assert output.count(str(tmp_path / "site")) == 4


def test_an_install_from_git_runs_and_keeps_types(source, tmp_path):
    env = install(f"git+{source.as_uri()}", tmp_path / "site")
    assert "no faults" in run([sys.executable, "-m", "compmodel", "doctor", "--backend", "gloo"], env, cwd=tmp_path)
    assert (tmp_path / "site/compmodel/py.typed").exists()
    script = """
        from concurrent.futures import Future
        from typing import assert_type
        import compmodel as cm

        class Config: ...

        assert_type(cm.broadcast(Config()), Config)
        assert_type(cm.broadcast(Config() if cm.get_rank() == 0 else None, tag="a"), Config)
        assert_type(cm.all_gather(Config()), list[Config])
        assert_type(cm.all_reduce(1.5, "mean", weight=2, async_op=True), Future[float])
    """
    mypy = [sys.executable, "-m", "mypy", "--cache-dir", os.fspath(ROOT / ".mypy_cache"), "--follow-imports=silent"]
    run([*mypy, write_script(tmp_path, script)], env, cwd=tmp_path)
