"""A forked process must reopen the files that it reads.

A fork shares its parent's position in each of them, so two processes that seek and read get each
other's examples. Opening a file on first use does not help: we have digested the data set by then.
"""

import contextlib
import os
import stat
from pathlib import Path


def reopen_files() -> None:
    """Give a new fork its own position in each file that is open only for reading."""
    import fcntl  # which Windows lacks

    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):  # such as the listing's own descriptor, closed by now
            number = int(link.name)
            only_reads = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if only_reads and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, inheritable=os.get_inheritable(number))
                os.close(own)
