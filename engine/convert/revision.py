"""Computes the converter's revision. A stored model that another revision built is rebuilt."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from importlib import metadata
from pathlib import Path

_ENGINE = Path(__file__).resolve().parent.parent
_WHOLE_FOLDERS = ("importer", "lower", "graph", "passes", "verify", "optimise", "precision", "tensors")
_ENTRY = "convert/build.py"
_LIBRARIES = ("torch", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy", "ml-dtypes", "sympy")
_IMPORT = re.compile(r"^ *(?:from|import) engine([\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE)
_TEXT_OR_COMMENT = re.compile(
    r'''("""(?:[^"\\]+|\\.|"(?!""))*+"""|\'\'\'.*?\'\'\'|"(?:[^"\\\n]+|\\.)*+"|'(?:[^'\\\n]+|\\.)*+'|\#[^\n]*)''',
    re.DOTALL,
)


@cache
def revision() -> str:
    """A digest of the converter's code and its libraries' versions, so that nobody has to remember to bump a number."""
    versions = [[found.version for found in metadata.distributions(name=library)][:1] for library in _LIBRARIES]
    return hashlib.sha256(repr((sorted(converter_code(_ENGINE).items()), versions)).encode()).hexdigest()[:12]


def converter_code(engine: Path) -> dict[str, str]:
    """The code of the converter's files and of all that they import, directly or not, by relative path."""
    pending = [engine / _ENTRY]  # reading it raises if it has moved
    for name in _WHOLE_FOLDERS:
        if not (files := list((engine / name).rglob("*.py"))):  # its changes would silently stop causing rebuilds
            raise FileNotFoundError(f"The revision covers {engine / name}, which has no Python files")
        pending += files
    code: dict[Path, str] = {}
    modules: set[str] = set()
    while pending:
        if (path := pending.pop()) in code:
            continue
        code[path] = without_comments(path.read_text(encoding="utf-8"))
        for module, names in _IMPORT.findall(code[path]):
            for name in {module, *(f"{module}.{name}" for name in re.findall(r"\w+", names))} - modules:
                modules.add(name)
                stem = engine.joinpath(*name.split("."))
                pending += [each for each in (stem.with_suffix(".py"), stem / "__init__.py") if each.is_file()]
    return {path.relative_to(engine).as_posix(): text for path, text in code.items()}


def without_comments(source: str) -> str:
    """Strips comments, docstrings and blank lines. It uses regular expressions because `ast` would slow each start."""
    parts, depth = _TEXT_OR_COMMENT.split(source), 0
    code: list[str] = []
    for before, token in zip(parts[::2], [*parts[1::2], "#"], strict=True):
        depth += sum(map(before.count, "([{")) - sum(map(before.count, ")]}"))
        starts_line = before.rstrip(" ").endswith("\n") or not (before or code)
        is_docstring = token.startswith('"""') and starts_line and depth == 0
        code += [before, "" if is_docstring or token.startswith("#") else token.replace("\n", "\\n")]
    return "\n".join(filter(None, map(str.rstrip, "".join(code).split("\n"))))
