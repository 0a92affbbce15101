"""Each plugin file imports the modules of its own folder."""

import importlib
import sys

import pytest
from command_line import ferrule_command

import ferrule
from ferrule.plugins.calling.access import definition_of

PLUGIN = """\
import ferrule
from ferrule import lang as T
{top}

def amount():
    {late}
    return {value}

@ferrule.plugin(namespace={namespace!r})
class Amount:
    def outputs(self, x):
        return ferrule.TensorSpec((amount(),))

    def enqueue(self, x, y):
        pass

    def reference(self, x):
        return amount()
"""
WAYS = {
    "at the top": ("import utils", "", "utils.K"),
    "from": ("from utils import K", "", "K"),
    "late": ("", "import utils", "utils.K"),
    "by name": ("import importlib.util", "", "importlib.import_module('utils').K"),
    "a package": ("import kit.parts", "", "kit.parts.K"),
    "late in a package": ("from kit import later", "", "later()"),
    "a plain folder": ("from plain import numbers", "", "numbers.K"),
}


def write(folder, amount, way, namespace):
    top, late, value = WAYS[way]
    files = {
        "ops.py": PLUGIN.format(top=top, late=late, value=value, namespace=namespace),
        "utils.py": f"K = {amount}",
        "kit/__init__.py": "def later():\n    from . import parts\n    return parts.K",
        "kit/parts.py": "from utils import K",
        "plain/numbers.py": "from kit.parts import K",
        "random.py": "1 / 0",
        "numpy/notes.py": "",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "ops.py"


def amount_of(creator):
    return definition_of(creator).interface.cls.reference(None, None)


@pytest.mark.parametrize("way", WAYS)
def test_identical_files_have_their_own_folders_modules_and_see_edits(tmp_path, monkeypatch, way):
    theirs = type(sys)("utils")
    monkeypatch.setitem(sys.modules, "utils", theirs)
    paths = [write(tmp_path / str(amount), amount, way, way) for amount in (1, 2)]
    first, second = (ferrule.load(path)[0] for path in paths)
    assert [amount_of(first), amount_of(second)] == [1, 2]
    assert ferrule.load(paths[1]) == (second,)
    (tmp_path / "2/utils.py").write_text("K = 3")
    assert [amount_of(ferrule.load(path)[0]) for path in paths] == [1, 3]
    assert sys.modules["utils"] is theirs
    assert not {"kit", "plain"} & sys.modules.keys()


@pytest.mark.parametrize(("place", "way"), [("lib", "insert(0, "), ("..", "append(")])
def test_a_folder_that_a_file_puts_on_the_path_is_its_own(tmp_path, monkeypatch, place, way):
    monkeypatch.setattr(sys, "path", list(sys.path))
    top = f"import os, sys\nsys.path.{way}os.path.dirname(__file__) + '/{place}')\nimport near"
    text = PLUGIN.format(top=top, late="import far", value="near.K * far.K", namespace=way[:6])
    creators = []
    for amount in (1, 2):
        folder = tmp_path / f"{amount}/plugins"
        (folder / "lib").mkdir(parents=True)
        (folder / place / "near.py").write_text(f"K = {amount}")
        (folder / place / "far.py").write_text(f"K = {10 * amount}")
        (folder / "ops.py").write_text(text)
        creators += ferrule.load(folder / "ops.py")
    assert list(map(amount_of, creators)) == [10, 40]
    del sys.modules["near"], sys.modules["far"]


def test_an_export_does_not_overwrite_a_neighbour(tmp_path):
    path, utils = write(tmp_path, 1, "from", "exporting"), tmp_path / "utils.py"
    done = ferrule_command("export", path, "--host", "onnxruntime", "-o", utils)
    assert "is read by this command" in done.err
    assert utils.read_text() == "K = 1"


def test_a_neighbour_does_not_hide_what_is_in_use(tmp_path):
    path = write(tmp_path, 1, "from", "hiding")
    path.write_text(f"{path.read_text()}\nimport numpy, random\nnumpy.ones(random.randint(1, 2))")
    assert amount_of(ferrule.load(path)[0]) == 1


def test_one_folders_files_share_a_module_with_each_other_and_the_application(
    tmp_path, monkeypatch
):
    first = write(tmp_path / "a", 1, "at the top", "sharing")
    other = first.with_name("other.py")
    other.write_text(f"{first.read_text().replace('sharing', 'changing')}\nutils.K = 4")
    creator = ferrule.load(first)[0]
    ferrule.load(other)
    assert amount_of(creator) == 4

    path = write(tmp_path / "b", 1, "at the top", "sharing")
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.delitem(sys.modules, "utils", raising=False)
    importlib.import_module("utils").K = 5
    assert amount_of(ferrule.load(path)[0]) == 5
    del sys.modules["utils"]
