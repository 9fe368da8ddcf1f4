"""The wheel, in an environment that has only what it asks for, from outside the checkout."""

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import transformers
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from families import stock_greedy
from install.systems import forget_potluck
from processes import Command, until

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("wheel")


def needed(distribution, extras=("",), found=None):
    """The installed distributions that this one needs, by name."""
    found = {} if found is None else found
    for one in map(Requirement, distribution.requires or ()):
        if not one.marker or any(one.marker.evaluate({"extra": extra}) for extra in extras):
            name, other = canonicalize_name(one.name), metadata.distribution(one.name)
            assert one.specifier.contains(other.version, prereleases=True), one
            if name not in found or one.extras:
                found[name] = other
                needed(other, ("", *one.extras), found)
    return found


class Installed:
    """Its dependencies are links to those of the tests."""

    def __init__(self, folder):
        self.folder, source, self._environment = folder, folder / "source", folder / "environment"
        shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source], check=True)
        shutil.rmtree(source)
        venv.create(self._environment, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", self._environment / "bin" / "python", "install"]
        options = ["--no-deps", "--no-index", "--no-compile", "--disable-pip-version-check"]
        subprocess.run([*pip, *options, *folder.glob("*.whl")], check=True, env=self._variables())
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": self._environment}))
        for one in needed(next(metadata.distributions(name="potluck", path=[str(self.site)]))).values():
            for name in {file.parts[0] for file in one.files} - {"..", "__pycache__", *os.listdir(self.site)}:
                (self.site / name).symlink_to(one.locate_file(name))

    def __call__(self, *arguments, **variables):
        command = [self._environment / "bin" / "potluck", *map(str, arguments)]
        env = self._variables() | variables
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=300)
        return done.returncode, done.stdout, done.stderr

    def _variables(self):
        return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("wheel"))


def test_it_holds_every_file_and_answers_as_transformers_does(installed, tiny, stock, own_cache):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    assert Path("server/page/index.html") in files(installed.site / "potluck") == files(ROOT / "src" / "potluck")
    options = ["--raw", "--max-tokens", 8, "--ignore-eos", "--temperature", 0, "--device", "cpu", "--threads", 1]
    # The installed source must compile its kernels, which is quicker without optimising.
    variables = {"POTLUCK_CACHE": str(own_cache / "wheel"), "NUMBA_OPT": "0", "PYTHONVERBOSE": "1"}
    code, out, err = installed("run", tiny("llama"), "Hello", *options, "--json", **variables)
    assert code == 0, err[-3000:]
    prompt = transformers.AutoTokenizer.from_pretrained(tiny("llama"))("Hello")["input_ids"]
    assert json.loads(out)["token_ids"] == stock_greedy(stock("llama"), prompt, 8)
    assert (str(installed.site / "potluck" / "start.py") in err, str(ROOT / "src") in err) == (True, False)


@pytest.mark.parametrize("words", ["host model --dir pool", "members pool", "run model Hello --pool invite"])
def test_without_net_a_pool_says_what_to_install(installed, words):
    code, _, err = installed(*words.split())
    assert (code, len(err.splitlines()), "[net]" in err) == (2, 1, True), err


def _use(site):
    forget_potluck()
    sys.path.insert(0, str(site))
    import potluck

    assert Path(potluck.__file__).is_relative_to(site)


def test_with_net_it_hosts_a_pool(installed, tiny, tmp_path):
    arguments = ["host", tiny("llama"), "--dir", tmp_path, "--listen", "127.0.0.1:0"]
    host = Command(*arguments, prepare=functools.partial(_use, installed.site))
    try:
        assert until(lambda: host.out or not host.running) is not True, host.err
        assert host.out.strip() == (tmp_path / "invite").read_text().strip()
    finally:
        host.kill()
