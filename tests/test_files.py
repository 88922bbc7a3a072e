import errno

import pytest

from hotblocks import HotblocksError
from hotblocks.files import atomic_path, check_writable


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    target = tmp_path / "a.txt"
    with pytest.raises(HotblocksError, match="already exists"), atomic_path(target, overwrite=False) as scratch:
        scratch.write_text("mine")
        target.write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_a_full_disk_keeps_the_old_file(tmp_path):
    (target := tmp_path / "a.txt").write_text("old")
    with pytest.raises(HotblocksError, match="No space"), atomic_path(target, overwrite=True) as scratch:
        scratch.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_checking_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "new" / "a.txt", overwrite=False)
    assert not list(tmp_path.iterdir())
