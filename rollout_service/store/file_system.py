"""The file system under a SQLite store: its reserved space and its mount."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from ..errors import SetupError

_MAX_RESERVE_BYTES = 32 * 2**20
_MOUNT_TABLE = Path("/proc/self/mounts")
_NETWORK_TYPES = frozenset({"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs"})
_LOCAL_LOCK_OPTIONS = frozenset({"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"})


class DiskReserve:
    """The file `path`, which occupies disk space until a transaction on a full disk needs it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size_bytes = min(_MAX_RESERVE_BYTES, shutil.disk_usage(path.parent).total // 8) or _MAX_RESERVE_BYTES
        self._is_allocated = False

    def allocate(self) -> bool:
        """Occupy the space if it is available, and return whether it is occupied."""
        if not self._is_allocated:
            with contextlib.suppress(OSError), self._path.open("ab") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, self.size_bytes)
                else:
                    file.write(bytes(max(0, self.size_bytes - file.tell())))
                    file.flush()
                self._is_allocated = True
        return self._is_allocated

    def release(self) -> None:
        """Return the space to the file system."""
        self._is_allocated = False
        with contextlib.suppress(OSError):
            os.truncate(self._path, 0)


def is_on_network_file_system(path: Path) -> bool:
    """Return whether `path` is on a network file system. Raise SetupError if its locks do not reach other hosts."""
    mounts: dict[Path, tuple[str, str]] = {}
    with contextlib.suppress(OSError):
        for line in _MOUNT_TABLE.read_text(errors="surrogateescape").splitlines():
            _, directory, type_name, options, *_ = line.split(" ")
            mounts[Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), directory))] = type_name, options
    type_name, options = next((mounts[parent] for parent in path.parents if parent in mounts), ("", ""))
    if type_name not in _NETWORK_TYPES:
        return False
    local_lock_options = _LOCAL_LOCK_OPTIONS.intersection(options.split(","))
    if local_lock_options:
        raise SetupError(
            f"--store: {path} is on {type_name} with the mount option {min(local_lock_options)}, so a second host "
            "could corrupt it; use a local disk or PostgreSQL"
        )
    return True
