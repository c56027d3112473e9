"""Makes a Python process on Linux behave as on a Mac, in the ways that a pty wrapper can notice.

`tests/run --bsd` puts this file into a Python environment of its own, which imports it at every
start. So the mode needs no variable, and it also holds in a process that tmux or Herdr starts.
"""

import errno
import fcntl
import os
import resource
import select
import signal
import socket
import sys
import time
import types

TTY_QUEUE_BYTES = 1022
SOCKET_BUFFER_BYTES = 8192
DESCRIPTOR_LIMIT = 256
MISSING_PATHS = ("/proc/", "/dev/full/")
MISSING_NAMES = {
    fcntl: ["F_NOTIFY", "DN_DELETE", "DN_MULTISHOT", "F_SETPIPE_SZ"],
    os: ["pidfd_open", "pipe2", "sched_getaffinity", "waitid"],
    select: ["epoll"],
    signal: ["pidfd_send_signal", "sigtimedwait", "sigwaitinfo"],
    socket: ["SO_PEERCRED"],
}

STARTED_AT = time.monotonic()
linux_monotonic = time.monotonic
linux_read = os.read
linux_write = os.write
linux_socket_init = socket.socket.__init__


def monotonic():
    return linux_monotonic() - STARTED_AT


def read(descriptor, size):
    if os.isatty(descriptor):
        size = min(size, TTY_QUEUE_BYTES)
    try:
        return linux_read(descriptor, size)
    except OSError as error:
        if error.errno == errno.EIO:
            return b""
        raise


def write(descriptor, data):
    """A write that may block takes all the data, on a Mac too."""
    if os.isatty(descriptor) and not os.get_blocking(descriptor):
        data = data[:TTY_QUEUE_BYTES]
    return linux_write(descriptor, data)


def socket_init(self, *arguments, **options):
    linux_socket_init(self, *arguments, **options)
    if self.family == socket.AF_UNIX:
        # Linux doubles the size that it is given.
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES // 2)


def refuse_missing_paths(event, arguments):
    if event not in ("open", "os.listdir", "os.scandir"):
        return
    path = arguments[0]
    if path is None or isinstance(path, int):
        return
    if f"{os.fsdecode(path)}/".startswith(MISSING_PATHS):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def limit_descriptors():
    """A parent that left more descriptors open than the limit must have raised the limit."""
    if len(os.listdir("/dev/fd")) < DESCRIPTOR_LIMIT:
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, hard))


def remove_missing_names():
    for module, names in MISSING_NAMES.items():
        for name in names:
            vars(module).pop(name, None)
    # A Mac has ctypes but no prctl, and this is the simplest way to take prctl away.
    sys.modules["ctypes"] = None


def claim_to_be_a_mac():
    sys.platform = "darwin"
    # On that platform urllib imports this module, to ask the system for its proxies.
    sys.modules["_scproxy"] = types.SimpleNamespace(_get_proxies=dict, _get_proxy_settings=dict)


claim_to_be_a_mac()
limit_descriptors()
remove_missing_names()
sys.addaudithook(refuse_missing_paths)
time.monotonic = monotonic
os.read = read
os.write = write
socket.socket.__init__ = socket_init
