import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import onnx
import psutil
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


def test_the_wheel_works_beside_the_user_s_own_app_and_engine(tmp_path):
    installed, home, scratch = (tmp_path / name for name in ("installed", "home", "scratch"))
    with zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))) as wheel:
        wheel.extractall(installed)
    assert sorted(path.name.partition("-")[0] for path in installed.iterdir()) == ["graphferry"] * 2
    assert (installed / "graphferry/py.typed").exists()
    assert (installed / "graphferry/_server/app/page/static/index.html").exists()

    # An environment with this one's libraries, but without its .pth files, which lead to the checkout.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "all.pth").write_text(
        f"{installed}\n{sysconfig.get_path('purelib')}\n"
    )
    (home / "app").mkdir(parents=True)  # with no __init__.py, so that any other `app` on the path would win
    scratch.mkdir()
    for name in ("app/mine.py", "engine.py"):
        (home / name).write_text("OWNER = 'user'")
    shutil.copy(Path(__file__).with_name("user_program.py"), home)
    graph = '<ir_version: 10, opset_import: ["" : 21]> g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(graph), home / "net.onnx")
    environment = {"PATH": os.environ["PATH"], "TMPDIR": str(scratch), "PYTHONPATH": str(home)}

    def run(*words):
        command = [tmp_path / "venv/bin/python", *words]
        return subprocess.check_output(
            command, cwd=home, env=environment, text=True, start_new_session=True, timeout=300
        )

    assert "convert" in run("-m", "graphferry", "--help")
    processes = list(map(int, run("user_program.py", installed).split()))
    assert processes
    assert (list(filter(psutil.pid_exists, processes)), list(scratch.iterdir())) == ([], [])
    assert [node.op_type for node in onnx.load(home / "saved.onnx").graph.node] == ["Neg"]
