"""How `run` and `bench` write their files."""

import errno
import os
import stat

import pytest

from sparsemla._tools.bench.records import OURS, Measurement, Results

from .test_refusals import assert_refused
from .test_streams import RUN


@pytest.fixture(params=["", ".json", ".md", ".png"])
def suffix(request):
    """What a command adds to `--output`: nothing for `run`, and for `bench` that of one of its files."""
    if request.param == ".png":
        pytest.importorskip("matplotlib")
    return request.param


@pytest.fixture
def save_to(command, suffix, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = tmp_path_factory.mktemp("bench") / "saved.json"
    Results({}, [Measurement("D1", "total", OURS, microseconds=5)]).save(saved)
    bench = ("bench", "--load", saved, *["--no-plot"] * (suffix != ".png"))
    return lambda output: command(*(bench if suffix else RUN), "--output", output)


@pytest.mark.parametrize("mode", [0o400, 0o660])
def test_a_replaced_file_keeps_its_permissions_and_its_links(save_to, suffix, tmp_path, mode):
    target, link = tmp_path / "target", tmp_path / f"out{suffix}"
    target.write_text("earlier")
    link.symlink_to(target)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(target, *owner)
    os.utime(target, (0, 0))
    target.chmod(mode)
    assert save_to("out").code == 0
    status = target.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)
    assert status.st_mtime > 0
    assert link.is_symlink()
    assert target.read_bytes() != b"earlier"


def test_a_new_file_follows_the_umask(save_to, suffix):
    earlier = os.umask(0o027)
    try:
        assert save_to("out").code == 0
    finally:
        os.umask(earlier)
    assert stat.S_IMODE(os.stat(f"out{suffix}").st_mode) == 0o640


@pytest.mark.parametrize("output", ["new/", "new/.", "new/deeper/..", "./", ""])
def test_a_folder_s_name_is_refused(save_to, tmp_path, output):
    assert_refused(save_to(output), f"--output {output!r} does not end in a file name")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "message"),
    [(os.mkdir, "not a regular file"), (os.mkfifo, "not a regular file"), (lambda p: os.symlink(p, p), "links")],
)
def test_what_is_no_file_is_refused_before_the_work(save_to, suffix, make, message):
    make(f"out{suffix}")
    run = save_to("out")
    assert_refused(run, f"out{suffix}", message)
    assert (run.out, os.listdir()) == ("", [f"out{suffix}"])


def test_a_name_that_is_too_long_is_refused_before_the_work(save_to):
    run = save_to("x" * 300)
    assert_refused(run, "too long")
    assert not run.out


def test_a_full_disk_leaves_the_earlier_file(save_to, suffix, tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    earlier = tmp_path / f"out{suffix}"
    earlier.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    assert_refused(save_to("out"), "cannot write out", "No space left")
    assert (earlier.read_text(), list(tmp_path.iterdir())) == ("earlier", [earlier])


def test_bench_does_not_write_over_its_layer_file(command, tmp_path):
    (tmp_path / "layer.json").write_text("a layer")
    run = command("bench", "--input", tmp_path / "layer.json", "--output", tmp_path / "layer")
    assert_refused(run, "layer.json is the input file")
