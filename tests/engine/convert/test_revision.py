import shutil
from pathlib import Path

import pytest

import engine
from engine.convert.revision import converter_code, without_comments

CODE = '''"""A module."""\n\nLIMIT = 3  # it's "few"\n"""Bytes."""\n\n\ndef f(x):\n    """Adds."""\n    return g(\n        """a\n\n# b""", "#c"\n    )\n'''


@pytest.mark.parametrize("edit", [("A module", "Two\nlines"), ("it's", "so"), ("Bytes", "Bits"), ('    """Adds."""', "    # adds\n")])  # fmt: skip
def test_comments_and_docstrings_do_not_count(edit):
    assert without_comments(CODE.replace(*edit)) == without_comments(CODE)


@pytest.mark.parametrize("edit", [("3", "4"), ("# b", "# d"), ("#c", "#d"), ("a\n\n", "a\n"), ("    return", "return")])
def test_code_and_texts_count(edit):
    assert without_comments(CODE.replace(*edit)) != without_comments(CODE)


def test_it_covers_what_the_converter_imports_and_not_the_server():
    files = converter_code(Path(engine.__file__).parent).keys()
    assert files >= {"torch_private.py", "tensors/dtypes.py", "options.py", "backends/onnxruntime/session.py"}
    assert not files & {"registry/registry.py", "scheduler/scheduler.py", "store/store.py"}


@pytest.mark.parametrize("moved", ["precision", "convert/build.py"])
def test_code_that_has_moved_is_an_error(tmp_path, moved):
    shutil.copytree(Path(engine.__file__).parent, tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "engine" / moved).rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match=moved):
        converter_code(tmp_path / "engine")
