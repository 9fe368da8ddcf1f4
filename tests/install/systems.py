"""Other systems, forced on Linux. potluck is imported anew, with a stand-in for their standard library."""

import builtins
import ctypes
import errno
import io
import os
import signal
import sys
import threading
import types

import psutil

_O_BINARY = 1 << 30
_NO_BUFFERING, _GENERIC_WRITE = 0x20000000, 0x40000000
_ABSENT_MODULES = ("fcntl", "resource", "termios", "tty", "pty", "pwd", "grp", "readline", "hivemind", "cryptography")
# The starts of the names that each system lacks.
_NOT_ON_MACOS = {
    "os": ("O_DIRECT", "O_TMPFILE", "posix_fa", "POSIX_FADV", "sched_", "fdatasync", "memfd", "copy_file_range"),
    "mmap": ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MAP_POPULATE"),
}
_NOT_ON_WINDOWS = {
    "os": (
        *_NOT_ON_MACOS["os"],
        *("pread", "pwrite", "readv", "writev", "fork", "nice", "getuid", "geteuid", "statvfs", "sysconf", "uname"),
        *("killpg", "setsid", "sendfile", "sync", "O_NONBLOCK", "O_CLOEXEC", "O_NOFOLLOW", "O_SYNC", "O_DSYNC"),
    ),
    "mmap": ("MADV_", "MAP_", "PROT_"),
    "signal": ("SIGKILL", "SIGHUP", "SIGUSR", "SIGPIPE", "SIGALRM", "SIGSTOP", "SIGQUIT", "alarm", "pthread_"),
    "socket": ("AF_UNIX", "MSG_DONTWAIT", "SO_REUSEPORT"),
    "time": ("clock_", "pthread_"),
}


def forget_potluck():
    for name in [name for name in sys.modules if name.partition(".")[0] == "potluck"]:
        del sys.modules[name]


def macos():
    import resource

    def getrusage(who):  # in bytes
        return types.SimpleNamespace(ru_maxrss=1024 * resource.getrusage(who).ru_maxrss)

    fcntl = {"F_NOCACHE": 48, "fcntl": lambda file, command, value: {48: 0}[command]}
    _become("darwin", _NOT_ON_MACOS | {"fcntl": ("",)}, {"fcntl": fcntl, "resource": {"getrusage": getrusage}})


def windows():
    """With a virus scanner, and with output in a code page."""

    class Process(psutil.Process):
        def memory_info(self):
            return types.SimpleNamespace(rss=(rss := super().memory_info().rss), peak_wset=rss)

    files = {"name": "nt", "O_BINARY": _O_BINARY, "O_NOINHERIT": 0, "open": _open_descriptor, "fsync": _fsync}
    kernel32 = types.SimpleNamespace(ReOpenFile=_reopen_file)
    changes = {"os": files, "psutil": {"Process": Process}, "ctypes": {"WinDLL": lambda *_, **__: kernel32}}
    changes["msvcrt"] = {"get_osfhandle": lambda descriptor: descriptor, "open_osfhandle": lambda handle, _: handle}
    io.open = _open_file
    _become("win32", _NOT_ON_WINDOWS, changes, _ABSENT_MODULES)
    sys.addaudithook(_guard_open_files)
    io.text_encoding = lambda encoding, stacklevel=2: encoding
    threading.Condition.wait = _wait_through_ctrl_c
    sys.stdout.reconfigure(encoding=os.environ.get("PYTHONIOENCODING") or "cp1252", errors="strict")
    sys.stderr.reconfigure(encoding="ascii", errors="backslashreplace")


def _become(platform, lacking, changes, absent=()):
    def system_library(name):
        """Only the one that every such system has, and of that only the function that yields a core."""
        own, function = ("kernel32", "SwitchToThread") if platform == "win32" else (None, "sched_yield")
        if name != own:
            raise OSError("no such library")
        return types.SimpleNamespace(**{function: ctypes.CDLL(None).sched_yield})

    def no_folder(real):
        def call(path, *arguments, **options):
            if str(path).startswith(("/proc", "/sys")) and _is_called_by("potluck"):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
            return real(path, *arguments, **options)

        return call

    def importing(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
        own = (globals or {}).get("__name__", "").startswith("potluck")
        if own and name.partition(".")[0] in absent:
            raise ModuleNotFoundError(f"No module named {name!r}")
        module = None if own and name == "msvcrt" else real(name, globals, locals, fromlist, level)
        if own and name in {*lacking, *changes}:
            return _StandIn(module, lacking.get(name, ()), changes.get(name, {}))
        return module

    changes |= {"sys": {"platform": platform}, "ctypes": changes.get("ctypes", {}) | {"CDLL": system_library}}
    os.stat, io.open = no_folder(os.stat), no_folder(io.open)
    builtins.open = io.open
    builtins.__import__ = importing
    forget_potluck()


class _StandIn:
    def __init__(self, module, lacking, changes):
        self.__dict__.update(changes, _module=module, _lacking=lacking)

    def __getattr__(self, name):
        if name.startswith(self._lacking):
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r} on this system")
        return getattr(self._module, name)


def _is_called_by(package):
    """Directly, or through the standard library's paths."""
    frame = sys._getframe()
    while (name := frame.f_globals.get("__name__", "").partition(".")[0]) in ("install", "pathlib", "shutil"):
        frame = frame.f_back
    return name == package


def _open_file(file, mode="r", buffering=-1, encoding=None, *arguments, real=io.open, **options):
    assert "b" in mode or encoding or not _is_called_by("potluck"), f"{file} is opened in the system's code page"
    return real(file, mode, buffering, encoding or (None if "b" in mode else "cp1252"), *arguments, **options)


def _open_descriptor(path, flags, *arguments):
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)
    assert flags & _O_BINARY, f"{path} is opened as text, so its line endings would be changed"
    return os.open(path, flags & ~_O_BINARY, *arguments)


def _reopen_file(handle, access, sharing, flags):
    """Linux's direct transfers have the same rules of alignment."""
    mode = os.O_RDWR if access & _GENERIC_WRITE else os.O_RDONLY
    return os.open(f"/proc/self/fd/{handle}", mode | (os.O_DIRECT if flags & _NO_BUFFERING else 0))


def _fsync(descriptor):
    import fcntl

    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")


def _wait_through_ctrl_c(self, timeout=None, real=threading.Condition.wait):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return real(self, timeout)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _maps(real=io.open):
    with real("/proc/self/maps", encoding="utf-8") as file:
        return file.read()


_scanned = set()


def _guard_open_files(event, arguments):
    if event not in ("os.remove", "os.rename", "os.symlink", "os.link") or not _is_called_by("potluck"):
        return
    if event.endswith("link"):
        raise OSError(errno.EPERM, "A required privilege is not held by the client")
    count = len(arguments) // 2
    paths = [
        os.path.realpath(path if folder < 0 else f"/proc/self/fd/{folder}/{path}")
        for path, folder in zip(arguments[:count], arguments[count:], strict=True)
    ]
    held = [one.path for one in psutil.Process().open_files()]
    held += [line.split(maxsplit=5)[-1] for line in _maps().splitlines()]
    is_new = event == "os.rename" and paths[1] not in _scanned
    _scanned.update(paths[1:])
    if is_new or any(f"{one}/".startswith(f"{path}/") for one in held for path in paths):
        raise PermissionError(errno.EACCES, "The file is being used by another process", paths[-1])
