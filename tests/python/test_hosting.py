"""Living inside other programs: forks, signals, limits on cores, and long lives."""

import functools
import subprocess

import hosted
import onnx.parser
import pytest

pytestmark = pytest.mark.needs("Linux")

# Stands in for a container: the process finds the files of its control group in the current folder.
MOCK_CGROUP = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

static const char *mocked(const char *path) {
    int is_mocked = path && (!strcmp(path, "/proc/self/cgroup") || !strncmp(path, "/sys/fs/cgroup", 14));
    return is_mocked ? path + 1 : path;
}

int open64(const char *path, int flags, int mode) {
    return ((int (*)(const char *, int, ...))dlsym(RTLD_NEXT, "open64"))(mocked(path), flags, mode);
}

int statx(int folder, const char *path, int flags, unsigned mask, void *facts) {
    int (*real)(int, const char *, int, unsigned, void *) = dlsym(RTLD_NEXT, "statx");
    return real(folder, mocked(path), flags, mask, facts);
}
"""


@pytest.fixture
def run(tmp_path):
    return functools.partial(hosted.run, tmp_path)


def test_a_child_that_is_forked_after_use_trains_as_its_parent_does(run):
    run("""
        trainer = start()
        trainer.step(x, x)
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.write(writer, repr(trainer.step(x, x)).encode())
            os._exit(0)
        assert os.read(reader, 99).decode() == repr(trainer.step(x, x))
    """)


def test_an_interrupt_falls_between_steps(run):
    run("""
        trainer, twin = start(), start()
        trainer.step(x, x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            while True:
                trainer.step(x, x)
        except KeyboardInterrupt:
            pass
        while twin.examples < trainer.examples:
            twin.step(x, x)
        assert twin.step(x, x) == trainer.step(x, x)
    """)


@pytest.mark.parametrize("call", ["step", "verify"])
def test_an_interrupt_ends_an_endless_loop_and_changes_nothing(run, tmp_path, call):
    (tmp_path / "model.anf").write_text("""
        weight w: f32[64] = 1;
        frozen calls: i64 = 0;
        fn main(x: f32[n, 64]) {
          assign(calls, calls + 1);
          x * w * while(fn(y: f32) { y > 2 }, fn(y: f32) { (y + 1,) }, amax(x))[0]
        }
    """)
    script = f"""
        import threading
        trainer, twin = start(), start()
        assert trainer.step(x, -x) == twin.step(x, -x)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            trainer.{call}(3 * x, x)
            sys.exit("it ended")
        except KeyboardInterrupt:
            pass
        assert trainer.model.weights["calls"] == 1 and trainer.step(x, -x) == twin.step(x, -x)
    """
    run(script, seconds=30)


def test_one_allowed_core_means_no_worker(run):
    run("""
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        threads = status("Threads")
        start().step(x, x)
        assert status("Threads") == threads
    """)


@pytest.mark.needs("two cores")
@pytest.mark.parametrize("version", [1, 2])
def test_a_quota_on_processor_time_limits_the_workers(run, tmp_path, version):
    (tmp_path / "mock.c").write_text(MOCK_CGROUP)
    subprocess.run(["cc", "-shared", "-fPIC", "mock.c", "-o", "mock.so", "-ldl"], cwd=tmp_path, check=True)
    for cores in (1, 2):
        files = {
            "proc/self/cgroup": "0::/\n" if version == 2 else "1:cpu:/\n",
            "sys/fs/cgroup/cgroup.controllers": "cpu\n",
            "sys/fs/cgroup/cpu.max": f"{cores}00000 100000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": f"{cores}00000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        script = 'before = status("Threads"); start().step(x, x); print(status("Threads") - before)'
        assert int(run(script, LD_PRELOAD=str(tmp_path / "mock.so"))) == cores - 1


@pytest.mark.needs("x86-64")
def test_no_page_is_writable_and_executable(run):
    run("""
        def pages(rights):
            lines = [line.split() for line in open("/proc/self/maps")]
            return {line[0] for line in lines if line[1] == rights and len(line) == 5}
        code, both = pages("r-xp"), pages("rwxp")
        trainer = start()
        trainer.step(x, x)
        assert pages("r-xp") - code and pages("rwxp") == both
    """)


@pytest.mark.slow
def test_many_steps_and_shapes_leak_nothing(run):
    run(
        """
        import ctypes
        # At any time, the kernel may fill up the arena's edge to a huge page, or split one: 2 MB either way.
        PR_SET_THP_DISABLE = 41
        assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        trainer, rows = start(), np.ones((1300, 64), np.float32)
        def growth(sizes):
            before = status("VmRSS")
            for size in sizes:
                trainer.step(rows[:size], rows[:size])
            return status("VmRSS") - before
        growth(range(1300, 1000, -1))
        shapes, steps = growth(range(1000, 0, -1)), growth([4] * 100_000)
        assert shapes < 1024 and steps < 256, (shapes, steps)
        """,
        seconds=900,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chain.anf", "chain.onnx"])
def test_a_chain_of_100000_nodes_overflows_no_stack(run, tmp_path, name):
    if name == "chain.anf":
        body = "x = sin(x) * w;" * 50_000
        (tmp_path / name).write_text(f"weight w: f32[64] = 1; fn main(x: f32[n, 64]) {{ {body} x }}")
    else:
        body = "".join(f"s{at} = Sin(x{at})  x{at + 1} = Mul(s{at}, w) " for at in range(50_000))
        ports = f"(float[n, 64] x0) => (float[n, 64] x50000) <float[64] w = {{{', '.join(['1'] * 64)}}}>"
        text = f'<ir_version: 10, opset_import: ["": 18]> main {ports} {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / name)
    script = f"""
        import concurrent.futures, math, threading
        threading.stack_size(512 << 10)
        train = lambda: anfora.Trainer(anfora.load("{name}"), "l1").step(x[:2], 0 * x[:2])
        loss, expected = concurrent.futures.ThreadPoolExecutor(1).submit(train).result(), 1.0
        for _ in range(50_000):
            expected = math.sin(expected)
        assert math.isclose(loss, expected, rel_tol=1e-3), (loss, expected)
    """
    run(script, seconds=900)
