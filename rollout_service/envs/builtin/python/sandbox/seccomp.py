"""The seccomp filter of the bubblewrap sandbox.

Resource limits apply per process, and RLIMIT_NPROC does not apply to root, so the filter forbids new processes.
"""

import errno
import platform
import struct

from ....protocol import EnvironmentFailure

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# System call numbers, in the order of `_ARCHITECTURES`.
_DENIED_SYSCALLS = {
    # New processes, threads or namespaces.
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "io_uring_setup": (425, 425),
    # Memory that RLIMIT_AS does not count.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # Ways to keep running while the sandbox is suspended.
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "timer_create": (222, 107),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    # Resources that namespaces do not fully isolate.
    "socket": (41, 198),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
}
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_SYSCALL_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ALLOW = 0x7FFF0000
_DENY = 0x00050000 | errno.EPERM
_FIRST_X32_SYSCALL = 0x40000000


def compile_seccomp_filter() -> bytes:
    """Return a classic BPF program that fails each of `_DENIED_SYSCALLS` with EPERM.

    An instruction is (opcode, jump offset if true, jump offset if false, operand).
    """
    machine = platform.machine()
    if machine not in _ARCHITECTURES:
        raise EnvironmentFailure(f"the bubblewrap sandbox runs on {' and '.join(_ARCHITECTURES)}, not on {machine}")
    architecture_index = list(_ARCHITECTURES).index(machine)
    deny = (_RETURN, 0, 0, _DENY)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_JUMP_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]), deny]
    program += [(_LOAD, 0, 0, _SYSCALL_NUMBER_OFFSET), (_JUMP_IF_AT_LEAST, 0, 1, _FIRST_X32_SYSCALL), deny]
    for numbers in _DENIED_SYSCALLS.values():
        number = numbers[architecture_index]
        if number is not None:
            program += [(_JUMP_IF_EQUAL, 0, 1, number), deny]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
