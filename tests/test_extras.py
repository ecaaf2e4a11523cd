"""A feature that lacks a package names a command that installs it."""

import importlib
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

import thinwire as tw
from thinwire import extras
from thinwire._kernels import devices

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_the_commands_ask_for_the_versions_that_the_package_declares():
    declared = {
        requirement.partition(";")[0]
        for requirements in PROJECT["optional-dependencies"].values()
        for requirement in requirements
    }
    for requirements in extras.REQUIREMENTS.values():
        assert {each.removeprefix("pytorch-") for each in requirements} <= declared


@pytest.mark.parametrize(("package", "feature"), [("torch", "torch"), ("mpi4py", "mpi")])
def test_a_transport(package, feature, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"Group.{feature} needs .* pip install '{package}>="):
        getattr(tw.Group, feature)()


@pytest.mark.parametrize(
    "name", ["accelerate", "lightning", "pytorch_lightning", "torchft", "transformers"]
)
def test_an_integration(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"thinwire.integrations.{name}", raising=False)
    with pytest.raises(ImportError, match=f"pip install .*'{name.replace('_', '-')}[>=]="):
        importlib.import_module(f"thinwire.integrations.{name}")


@pytest.mark.parametrize(
    ("missing", "cause"), [("triton", "pip install .*'triton>="), ("a compiler", "Python.h")]
)
def test_a_gpu_that_cannot_be_used_is_not_silent(missing, cause, monkeypatch):
    gpu = mock.Mock(**{"try_kernel.side_effect": RuntimeError("Python.h: No such file")})
    monkeypatch.setattr(devices, "_gpu", lambda place: gpu)
    monkeypatch.setattr(extras, "is_installed", lambda package: package != missing)
    with pytest.warns(UserWarning, match=f"to the host and back.*{cause}"):
        assert not devices.has_kernels(mock.Mock(type="cuda"))
