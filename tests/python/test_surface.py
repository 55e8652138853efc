"""Programs and scripts written against one release run under every later one."""

import pkgutil

import pytest

import sievelet as sv
import surface


def test_nothing_promised_is_gone_or_changed():
    assert surface.broken() == []


def test_nothing_becomes_public_unnoticed():
    promised = set(surface.promised())
    unlisted = [line for line in surface.current() if line not in promised]
    assert unlisted == [], "make these private, or promise them: python tests/python/surface.py"


def test_no_module_shows_a_name_by_accident():
    packages = (sv, sv.onnx, sv.torch)
    modules = [m.name for one in packages for m in pkgutil.iter_modules(one.__path__)]
    assert {name for name in modules if not name.startswith("_")} == {"onnx", "torch"}
    for package in packages:
        shown = {name for name in vars(package) if not name.startswith("_")} - {"onnx", "torch"}
        assert shown == set(getattr(package, "__all__", ()))


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, more=0, *, other=0, c=2, **rest)", True),
        ("f(a=None, b=1, *, c=2)", True),
        ("f(a, b, *, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
        ("f", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, more=0, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=0, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=2, needed)", False),
    ],
)
def test_which_changes_keep_a_promise(new, compatible):
    assert surface.keeps(new, "f(a, b=1, *, c=2)") == compatible
