import errno

from numba.core.caching import IndexDataCacheFile

from lesionfield.segmentation.kernels import kernel


def test_kernel_compiles_when_cache_disk_is_full(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_disk_full)

    @kernel("i8(i8)")
    def double_number(number):
        return 2 * number

    assert double_number(21) == 42
