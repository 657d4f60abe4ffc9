"""Validation of the name of a C controller."""

import ntpath
import re

#: Headers of ISO C, POSIX, glibc, newlib, the Microsoft C runtime and Arduino. A header of the same name on the
#: include path would shadow them.
_SYSTEM_HEADERS = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg stdatomic
    stdbit stdbool stdckdint stdcountof stddef stdint stdio stdlib stdnoreturn string tgmath threads time uchar wchar
    wctype
    aio cpio devctl dirent dlfcn endian fcntl fmtmsg fnmatch ftw glob grp iconv langinfo libgen libintl monetary mqueue
    ndbm netdb nl_types poll pthread pwd regex sched search semaphore spawn strings stropts syslog tar termios trace
    ulimit unistd utime utmpx wordexp
    aliases alloca ar argp argz byteswap elf envz err error execinfo features fpu_control fstab fts gconv getopt gshadow
    ieee754 ifaddrs lastlog link malloc mcheck memory mntent nss obstack paths printf proc_service pty re_comp regexp
    resolv sgtty shadow stab stdio_ext syscall sysexits termio thread_db ttyent ucontext utmp values wait
    envlock fastmath ieeefp newlib picolibc reent unctrl unwind
    conio corecrt crtdbg direct intrin io process sal share tchar vadefs vcruntime windows
    arduino binary pins_arduino
"""
#: Prefixes that produce a type name of the C library: `argp_state` and `res_state`.
_RESERVED_PREFIXES = ("argp", "res")
_MAX_NAME_LENGTH = 40


def validate_c_name(name: str) -> None:
    """Raise `ValueError` unless `name` is valid as the stem of a header and as the prefix of C symbols.

    `name` never appears in C without a suffix, so a keyword or a function of the C library is a valid name.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _MAX_NAME_LENGTH:
        raise ValueError(
            f"--name must be up to {_MAX_NAME_LENGTH} letters, digits and _, and start with a letter, got {name!r}"
        )
    if name.lower() in _SYSTEM_HEADERS.split():
        raise ValueError(f"{name}.h would shadow the system header <{name.lower()}.h>: choose another --name")
    if name in _RESERVED_PREFIXES:
        raise ValueError(f"{name}_state is a type of the C library: choose another --name")
    if ntpath.isreserved(name):
        raise ValueError(f"{name} is a device name on Windows: choose another --name")
