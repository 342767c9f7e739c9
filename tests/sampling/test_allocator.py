import platform
import time

import psutil
import pytest

from monai_unc.sampling import allocator


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_gaps_between_living_blocks_are_given_back_while_the_work_goes_on(monkeypatch):
    monkeypatch.setattr(allocator, "_QUICK_SECONDS", 0)
    resident = psutil.Process().memory_info
    blocks = [bytearray(b"1") * 10**5 for _ in range(3000)]  # too small for pages of their own
    blocks = blocks[::-20]
    full, deadline = resident().rss, time.monotonic() + 10
    with allocator.keeping_the_peak_low():
        while resident().rss > full - 200e6:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert all(each.count(b"1") == 10**5 for each in blocks)
