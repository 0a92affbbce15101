import subprocess
import sys

import numpy as np
import pytest

import ferrule
from ferrule import loading
from ferrule.plugins.calling import registry

SOURCE = """
import ferrule
from ferrule import lang as T

@ferrule.plugin(namespace={namespace!r}, version={version!r})
class Constant:
    def outputs(self, x):
        return ferrule.TensorSpec(())

    def enqueue(self, x, y):
        for _ in T.parallel(1):
            y[()] = {value}
"""


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    ferrule.registry.creators()
    for module, table in ((registry, "_classes"), (registry, "_compiled"), (loading, "_files")):
        monkeypatch.setattr(module, table, dict(getattr(module, table)))


def write(path, namespace="acme", version="1", value=1):
    path.write_text(SOURCE.format(namespace=namespace, version=version, value=value))
    return path


def test_creators_are_found_by_name_version_and_namespace(tmp_path):
    keys = [("acme", "1"), ("acme", "2"), ("other", "1")]
    made = [ferrule.load(write(tmp_path / f"{i}.py", *key))[0] for i, key in enumerate(keys)]
    assert [registry.find("Constant", version, namespace) for namespace, version in keys] == made
    assert registry.find("Constant", "2") is made[1]
    with pytest.raises(ferrule.PluginError, match="several namespaces: 'acme', 'other'"):
        registry.find("Constant")


def test_a_missing_plugin_is_named_with_its_near_matches():
    with pytest.raises(ferrule.PluginError) as caught:
        registry.find("NonZero", "2", "nvidia")
    assert "'NonZero', version '2', in namespace 'nvidia'" in str(caught.value)
    assert "NonZeroPlugin, version '1', in namespace 'ferrule'" in str(caught.value)


def test_loading_again_is_free_and_sees_edits(tmp_path):
    path, x = write(tmp_path / "it's a plugin.py"), np.ones(1, "f")
    (first,) = ferrule.load(path)
    assert ferrule.load(path) == (first,)
    assert first()(x) == 1
    ferrule.load(write(path, value=25))
    assert registry.find("Constant", "1", "acme")()(x) == 25


def test_two_files_cannot_claim_one_name(tmp_path):
    (first,) = ferrule.load(write(tmp_path / "a.py"))
    with pytest.raises(ferrule.PluginError, match=r"declared at both .*a\.py:7 and .*b\.py:7"):
        ferrule.load(write(tmp_path / "b.py", value=2))
    assert registry.find("Constant", "1", "acme") is first


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "plugin.py: no such file"),
        (b"x = 1", "declares no plugin"),
        (b"def (", "neither a library nor valid Python"),
        (b"\x00\x01\xff", "neither a library nor valid Python"),
        (b"\x7fELF but not really", "cannot load the library"),
        (
            SOURCE.format(namespace="half", version="1", value=1).encode() + b"1 / 0",
            "plugin.py:13:1: ZeroDivisionError",
        ),
    ],
)
def test_a_bad_file_is_explained_and_registers_nothing(tmp_path, contents, message):
    path, before = tmp_path / "plugin.py", registry.creators()
    if contents:
        path.write_bytes(contents)
    with pytest.raises(ferrule.FerruleError, match=message):
        ferrule.load(path)
    assert registry.creators() == before


def test_a_library_that_was_replaced_is_loaded_again(tmp_path):
    from ferrule.compiler.toolchain import host_compiler

    for number in (1, 2):
        (tmp_path / "a.cpp").write_text(f'extern "C" int number() {{ return {number}; }}')
        host_compiler().run(["-shared", "-nostdlib", "a.cpp", "-o", "new.so"], tmp_path)
        library = (tmp_path / "new.so").replace(tmp_path / "lib.so")
        assert [loading.open_shared_object(library).number() for _ in "ab"] == [number] * 2


@pytest.mark.parametrize(
    "text", ["x = " + "1 + " * 100_000 + "1", "x = " + "-" * 100_000 + "1"], ids=["sum", "signs"]
)
def test_a_file_too_deep_for_python_is_refused(tmp_path, text):
    (tmp_path / "deep.py").write_text(text)
    with pytest.raises(ferrule.FileError, match="nested too deeply"):
        ferrule.load(tmp_path / "deep.py")


def test_the_built_ins_are_found_without_being_imported_first():
    script = (
        "import sys, ferrule.registry\n"
        "assert 'ferrule.ops' not in sys.modules\n"
        "print(ferrule.registry.find('NonZeroPlugin').namespace)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ferrule\n"
