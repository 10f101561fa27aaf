"""python -m tilewright record."""

import signal
import subprocess
import sys
import textwrap
import zipapp

import pytest

import tilewright as tw
from emulator.api import environment
from generator import WORKLOADS
from generator.select import shipping
from tilewright import registry
from tilewright.core.row import row_op_of
from tilewright.hardware import arch_named
from tilewright.measure import workload
from tilewright.runtime import launch_plan

PRELUDE = """
import os, sys
import tilewright as tw

def half(*shape):
    return tw.empty(shape, "bfloat16")

def linear(m):
    tw.linear(half(m, 64), half(32, 64))
"""


@pytest.fixture
def record(tmp_path):
    def run(script, *words):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        command = [sys.executable, "-m", "tilewright", "record", *(words or ("-o", "my.csv", "script.py"))]
        env = environment(gpus="h100:4", execute=0)
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture
def rows(tmp_path):
    return lambda: [f"{entry.op} {entry.row}" for entry in workload.read([tmp_path / "my.csv"])]


def test_every_op_reaches_the_tuner(record, rows, tmp_path):
    child = record("""
        for _ in range(3):
            linear(16)
        tw.linear(half(2, 8, 64), half(32, 64), half(32))
        tw.matmul(half(3, 64, 24).mT, half(3, 64, 40), activation="relu")
        tw.plan(tw.matmul, *(tw.empty((8, 8), "float32") for _ in "ab"), precision="tf32")
        a, b = tw.empty((8, 256), "float8_e4m3fn"), tw.empty((128, 256), "float8_e4m3fn").T
        for shapes in (((), ()), ((8, 1), (1, 128)), ((8, 2), (2, 1))):
            tw.scaled_matmul(a, b, *(tw.empty(shape, "float32") for shape in shapes))
        tw.scaled_matmul(a, tw.empty((256, 128), "float8_e4m3fn"), *(tw.empty((), "float32") for _ in "ab"))
        q, kv = half(2, 8, 5, 64), half(2, 2, 300, 64)
        tw.attention(q, kv, kv, causal="bottom_right", window=100, sinks=half(8))
        tw.attention(q, kv, kv, causal="top_left")
        ids = tw.empty((6, 2), "int32")
        tw.grouped_matmul(half(6, 64), half(4, 64, 32).mT, ids)
        tw.grouped_matmul(half(9, 64), half(4, 32, 64), offsets=tw.empty((4,), "int32"))
        tw.moe(half(6, 64), half(4, 48, 64), half(4, 64, 24), ids, half(6, 2))
        tw.add(half(4, 8), half(4, 8))
        tw.gated_linear(half(8, 64), half(32, 64), half(32, 64))
        tw.rms_norm(half(2, 3, 64), half(64))
        tw.rope(half(6, 4, 64), half(6, 2, 64), half(9, 32), ids[:, 0])
        tw.topk_routing(half(6, 16), 2, out=(ids, tw.empty((6, 2), "float32")))
        images = half(2, 9, 12, 16).transpose(0, 3, 1, 2)
        tw.conv2d(images, half(8, 3, 2, 16).transpose(0, 3, 1, 2), stride=2, padding=(1, 0), dilation=(1, 2))
        tw.conv2d(images, half(8, 16, 1, 1))
        tw.conv2d(half(3, 32, 32), half(8, 3, 7, 7), stride=2, padding=3)
        tw.linear(half(4, 256), tw.QuantizedWeight.quantize(half(32, 256), "int4", group_size=64))
        tw.grouped_matmul(half(6, 64), tw.QuantizedWeight.quantize(half(4, 32, 64), "nvfp4"), ids)
    """)
    assert child.returncode == 0, child.stderr
    attention = "attention dtype=bfloat16 batch=2 heads_q=8 heads_kv=2 seq_q=5"
    assert rows() == [
        "matmul m=16 n=32 k=64",
        "matmul m=16 n=32 k=64 bias=True",
        "matmul layout=tn batch=3 m=24 n=40 k=64 activation=relu",
        "matmul dtype=float32 layout=nn m=8 n=8 k=8 precision=tf32",
        "scaled_matmul m=8 n=128 k=256",
        "scaled_matmul scales=row m=8 n=128 k=256",
        "scaled_matmul scales=block m=8 n=128 k=256",
        "scaled_matmul layout=nn m=8 n=128 k=256",
        f"{attention} seq_k=300 head_dim=64 causal=True window=100 sinks=True",
        f"{attention} seq_k=300 head_dim=64 causal=True mask_alignment=top_left",
        "grouped_matmul layout=nn tokens=6 top_k=2 experts=4 n=32 k=64",
        "grouped_matmul tokens=9 experts=4 n=32 k=64 form=offsets",
        "grouped_matmul tokens=6 top_k=2 experts=4 n=48 k=64 form=moe",
        "add m=4 n=8",
        "gated_linear m=8 n=32 k=64",
        "rms_norm m=6 n=64",
        "rope tokens=6 heads_q=4 heads_kv=2 head_dim=64 rotary_dim=32 table_dtype=bfloat16",
        "topk_routing tokens=6 experts=16 top_k=2",
        "conv2d batch=2 height=9 width=12 in_channels=16 out_channels=8 filter=3 stride=2 padding=1 "
        "filter_width=2 padding_width=0 dilation_width=2",
        "matmul m=216 n=8 k=16",
        "conv2d layout=nchw height=32 width=32 in_channels=3 out_channels=8 filter=7 stride=2 padding=3",
        "matmul m=4 n=32 k=256 weights=int4 group_size=64",
        "grouped_matmul tokens=6 top_k=2 experts=4 n=32 k=64 weights=nvfp4",
    ]
    entries = workload.read([tmp_path / "my.csv"])
    assert {entry.op for entry in entries} == set(registry.workload_samples())
    assert not any(entry.name for entry in entries)
    assert f"make wheel WORKLOAD='default {tmp_path / 'my.csv'}'" in child.stderr
    assert f"wrote {len(entries)} rows" in child.stderr
    assert shipping.decide(arch_named("sm_90a"), entries, [], []).kernels


def test_each_default_row_is_recorded_as_the_same_problem():
    for entry in workload.read([WORKLOADS]):
        for problem in entry.problems:
            kind = registry.workload_samples()[row_op_of(problem)].row
            row = kind.parse(kind.nearest(problem, entry.row.call()).cells())
            again = [one.key for one in row.call().lower().problems]
            assert again == [one.key for one in entry.problems], entry


def test_a_problem_that_no_row_holds_is_a_comment(record, rows, tmp_path):
    child = record("""
        linear(1)
        tw.linear(half(8, 128)[:, ::2], half(32, 64))
        tw.linear(half(8, 0), half(32, 0))
        x = tw.empty((64, 64), "float16")
        tw.linear(x, x, config=tw.Config(fp16_accumulate=True))
    """)
    text = (tmp_path / "my.csv").read_text()
    for reason in ("x has no contiguous axis", "k is '0'", "CONFIGS="):
        assert reason in text and reason in child.stderr
    assert rows() == ["matmul m=1 n=32 k=64"]
    assert "heads_q" not in text


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(3)", 3, "wrote 1 row"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("tw.linear(half(1, 2), half(3, 4))", 1, "Traceback"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "wrote 1 row"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    ],
)
def test_it_ends_as_the_program_does_and_keeps_the_rows(record, rows, ending, status, words):
    child = record(f"linear(1); {ending}")
    assert child.returncode == status and words in child.stderr
    assert rows() == ["matmul m=1 n=32 k=64"]


GENERATION = """
    def attend(queries, keys, heads=8, **options):
        cache = half(1, 2, 2048, 64)[:, :, :keys]
        tw.attention(half(1, heads, queries, 64), cache, cache, **options)

    def generate(prompt, tokens):
        attend(prompt, prompt, causal=True)
        for keys in range(prompt + 1, prompt + tokens + 1):
            attend(1, keys, causal="bottom_right")
            attend(1, keys, heads=4, causal="bottom_right", window=128)
            attend(1, keys)
            attend(1, 1500)
"""


def lengths(path):
    rows = (entry.row for entry in workload.read([path]))
    return [(row.heads_q, row.seq_q, row.causal, row.seq_k_from, row.seq_k) for row in rows]


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_growing_cache_is_one_row(record, tmp_path, ending):
    record(
        f"{GENERATION}\n    generate(7, 200); generate(990, 20); attend(990, 77); attend(990, 990); {ending}"
    )
    assert lengths(tmp_path / "my.csv") == [
        (8, 7, True, None, 7),
        (8, 1, True, 8, 1010),
        (4, 1, True, 8, 1010),
        (8, 1, False, 8, 1010),
        (8, 1, False, None, 1500),
        (8, 990, True, None, 990),
        (8, 990, False, None, 77),
        (8, 990, False, None, 990),
    ]


def test_a_cache_that_grows_in_two_processes_is_one_row(record, tmp_path):
    script = """
    if not os.fork():
        sys.exit(generate(50, 9))
    os.wait()
    generate(50, 5)
    """
    record(GENERATION + script)
    assert lengths(tmp_path / "my.csv")[1:3] == [(8, 1, True, 51, 59), (4, 1, True, 51, 59)]
    assert len(lengths(tmp_path / "my.csv")) == 5


def test_a_call_that_no_row_equals_is_named(record, tmp_path):
    child = record("tw.linear(half(8, 64), half(32, 64), out=half(32, 8).T)")
    (entry,) = workload.read([tmp_path / "my.csv"])
    assert entry.name.startswith("near matmul") and "c=col16" in entry.name and "1 near" in child.stderr


def test_forks_late_threads_and_a_change_of_folder(record, rows):
    record("""
        import threading
        os.chdir("/")
        if not os.fork():
            sys.exit(linear(1) or linear(2))
        os.wait()
        linear(2)
        threading.Timer(0.2, linear, [3]).start()
    """)
    assert rows() == [f"matmul m={m} n=32 k=64" for m in (1, 2, 3)]


@pytest.mark.parametrize("of_parent", [[], [1]])
def test_a_fork_that_outlives_its_parent_adds_its_rows(record, rows, of_parent):
    child = record(f"""
        import time
        parent = os.getpid()
        if not os.fork():
            while os.getppid() == parent:
                time.sleep(0.01)
            sys.exit(linear(2))
        list(map(linear, {of_parent}))
    """)
    assert "still running" in child.stderr
    assert rows() == [f"matmul m={m} n=32 k=64" for m in (*of_parent, 2)]


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_the_program_stays_main_until_python_ends(record, tmp_path, program):
    script = """
        import atexit, pickle
        class State: ...
        log = open("log.txt", "w")
        def note(text):
            log.write(text)
        os.chdir("/")
        note(__file__)
        atexit.register(lambda: note(" " + type(pickle.loads(pickle.dumps(State()))).__name__))
    """
    record(script, "-o", "my.csv", *program)
    assert (tmp_path / "log.txt").read_text() == f"{tmp_path / 'script.py'} State"


@pytest.mark.parametrize("program", [["app"], ["app.pyz"], ["-m", "app"], ["app/__main__.py"]])
def test_every_form_of_program_runs_and_can_spawn(record, rows, tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(
        PRELUDE
        + textwrap.dedent("""
            import multiprocessing
            if __name__ == "__main__":
                linear(4)
                multiprocessing.get_context("spawn").Process(target=print, args=["spawned"]).start()
        """)
    )
    zipapp.create_archive(tmp_path / "app")
    assert record("", "-o", "my.csv", *program).stdout == "spawned\n"
    assert rows() == ["matmul m=4 n=32 k=64"]


@pytest.mark.parametrize("program", [["-m", "json.absent"], ["-m", "email"], ["."]])
def test_a_package_or_folder_without_a_program_is_named(record, tmp_path, program):
    child = record("", "-o", "my.csv", *program)
    assert child.returncode == 1 and f"{program[-1]} is no module that Python can run" in child.stderr
    assert not (tmp_path / "my.csv").exists()


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_the_program_gets_its_arguments(record, rows, program):
    script = "linear(1); print(__name__, os.path.basename(sys.argv[0]), *sys.argv[1:])"
    child = record(script, "-o", "my.csv", *program, "-o", "x", "--", "--help")
    assert child.stdout.split() == ["__main__", "script.py", "-o", "x", "--", "--help"] and rows()


def test_a_script_imports_from_its_own_folder(record, rows, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/beside.py").write_text(PRELUDE)
    (tmp_path / "inner/main.py").write_text("import beside; beside.linear(5)")
    record("", "-o", "my.csv", "inner/main.py")
    assert rows() == ["matmul m=5 n=32 k=64"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-o script.py script.py", "script.py exists"),
        ("-o none/my.csv script.py", "cannot write none/my.csv"),
        ("-o my.csv absent.py", "there is no script absent.py"),
        ("-o my.csv -m absent.part", "there is no module absent.part"),
        ("-o my.csv", "name the program"),
    ],
)
def test_a_mistake_runs_nothing_and_loses_nothing(record, tmp_path, words, complaint):
    child = record("print('ran')", *words.split())
    (line,) = child.stderr.splitlines()
    assert child.returncode == 1 and complaint in line and not child.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]
    assert (tmp_path / "script.py").read_text().endswith("print('ran')")


def test_no_calls_leave_no_file(record, tmp_path):
    assert "no problem was recorded" in record("").stderr and not (tmp_path / "my.csv").exists()


def test_a_repeat_call_never_reaches_the_hook(monkeypatch):
    seen = []
    monkeypatch.setattr(launch_plan, "OBSERVERS", [lambda problem, call: seen.append(problem)])
    x = tw.zeros((7, 88), "float16")
    for _ in range(3):
        tw.linear(x, x)
    assert [problem.sizes for problem in seen] == [(1, 7, 7, 88)]
