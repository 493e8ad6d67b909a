"""With this folder on PYTHONPATH, every Python process lacks what it would lack on macOS."""

import ctypes
import errno
import fcntl
import fnmatch
import importlib
import os
import re
import selectors
import sys
import sysconfig

import psutil  # noqa: F401  It has to choose its Linux half.

# All that typeshed has for Linux and not for macOS, up to Python 3.14. Some builds for macOS lack F_OFD_* too.
LINUX_ONLY = {
    "os posix": """
        CLONE_* EFD_* GRND_* MFD_* O_DIRECT O_LARGEFILE O_NOATIME O_PATH O_RSYNC O_TMPFILE *PIDFD* POSIX_FADV_*
        POSIX_SPAWN_CLOSEFROM RTLD_DEEPBIND RWF_* SCHED_[BDIN]* SCHED_RESET* SPLICE_* ST_[AMSW]* ST_NO[ADE]*
        ST_RELATIME TFD_* XATTR_* copy_file_range eventfd* fdatasync getrandom [gs]etres?id *xattr memfd_create
        pidfd_open pipe2 posix_fa* sched_[gs]et[aps]* sched_rr_* setns splice timerfd_* unshare waitid*
    """,
    "socket _socket": """
        AF_A[LSTX]* AF_[BCEKNPQTVWX]* AF_IRDA AF_LLC AF_RDS AF_ROSE AF_SECURITY ALG_* BDADDR_* BT* CAN_* ETH_*
        HCI_* IOCTL_* IPPROTO_MPTCP *UDPLITE* IP*_RECVERR IPX_* IP_BIND_* IP_FREEBIND IP_RECVORIG* IP_TRANSPARENT
        *J1939* L2CAP_* MSG_CMSG_* MSG_CONFIRM MSG_ERRQUEUE MSG_FASTOPEN MSG_MORE NETLINK_* NI_IDN PACKET_*
        PF_[CPR]* RDS_* SCM_CREDENTIALS SOCK_CLOEXEC SOCK_NONBLOCK SOL_[ABCHLNR]* SOL_IPX SOL_SCO SOL_TIPC
        SO_BINDTO* SO_DOMAIN SO_INCOMING_* SO_MARK SO_ORIGINAL_DST SO_P* TCP_CC_* TCP_CONGESTION TCP_CORK
        TCP_[DILQRSTUWZ]* TCP_FASTOPEN_* TCP_KEEPIDLE TCP_MD5* TIPC_* *VM_SOCKETS* VMADDR_*
    """,
    "select": "EPOLL* POLLMSG POLLRDHUP epoll",
    "selectors": "EpollSelector",
    "signal _signal": "SIGCLD SIGPOLL SIGPWR SIGRTM* SIGSTKFLT pidfd_* sigtimedwait sigwaitinfo struct_siginfo",
    "resource": "RLIMIT_MSGQUEUE RLIMIT_NICE RLIMIT_OFILE RLIMIT_RT* RLIMIT_SIGPENDING RUSAGE_THREAD prlimit",
    "fcntl": """
        DN_* FICLONE* F_*SEAL* F_DUPFD_QUERY F_EXLCK F_SHLCK F_*64 F_*OWN_EX F_*PIPE_SZ F_?ETSIG
        F_*RW_HINT F_NOTIFY F_OFD_* F_OWNER_* I_* LOCK_MAND LOCK_R* LOCK_WRITE RWH_*
    """,
    "time": "CLOCK_BOOTTIME CLOCK_TAI pthread_getcpuclockid",
    "mmap": """
        MADV_DO*DUMP MADV_DO*FORK MADV_*HUGEPAGE MADV_HWPOISON MADV_*MERGEABLE MADV_REMOVE MAP_DENYWRITE
        MAP_EXECUTABLE MAP_POPULATE MAP_STACK
    """,
    "errno": """
        EADV EBADE EBADFD EBADR EBADRQC EBADSLT EBFONT ECHRNG ECOMM EDEADLOCK EDOTDOT EHWPOISON EISNAM EKEY*
        EL[23IN]* EMEDIUMTYPE ENAVAIL ENOANO ENOCSI ENOKEY ENOMEDIUM ENONET ENOPKG ENOTNAM ENOTUNIQ EREMCHG
        EREMOTEIO ERESTART ERFKILL ESRMNT ESTRPIPE EUCLEAN EUNATCH EXFULL
    """,
    "termios": """
        B??????? B460800 B500000 B576000 B921600 CBAUD* CIBAUD IBSHIFT IOCSIZE_* IUCLC NCC N_* OLCUC TCFLSH
        TC[GS]ET* TCSBRK* TCXONC TIOCGICOUNT TIOC?LCKTRMIOS TIOC?SERIAL TIOC?SOFTCAR TIOCINQ TIOCLINUX TIOCMIWAIT
        TIOCSER* TIOCTTYGSTRUCT VSWTC* XCASE XTABS
    """,
}
NOT_IN_LIBC = (
    r"cap[gs]et|clearenv|inotify_\w+|memfd_create|prctl|process_vm_\w+|setns|syscall|umount2|unshare"
)


def look_up_function(library, name, real=ctypes.CDLL.__getitem__):
    if re.fullmatch(NOT_IN_LIBC, name):
        raise AttributeError(f"dlsym(RTLD_DEFAULT, {name}): symbol not found")
    return real(library, name)


def hide_kernel_files(event, arguments):
    """From all but psutil, which has other ways there."""
    is_listed = event in ("open", "os.listdir", "os.scandir") and re.match("/(proc|sys)/", str(arguments[0]))
    if is_listed and not sys._getframe(1).f_globals["__name__"].startswith("psutil"):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])


def control_file(descriptor, command, *arguments, real=fcntl.fcntl):
    if command == fcntl.F_GETPATH:
        return os.readlink(b"/proc/self/fd/%d" % descriptor)
    return real(descriptor, command, *arguments)


fcntl.F_GETPATH, fcntl.fcntl = 50, control_file
sysconfig.get_config_vars()  # their file is named after the platform
for modules, patterns in LINUX_ONLY.items():
    is_linux_only = re.compile("|".join(map(fnmatch.translate, patterns.split()))).match
    for module in map(importlib.import_module, modules.split()):
        for name in filter(is_linux_only, dir(module)):
            delattr(module, name)
        if hasattr(module, "__all__"):
            module.__all__ = [name for name in module.__all__ if hasattr(module, name)]
selectors.DefaultSelector = selectors.PollSelector
ctypes.CDLL.__getitem__ = look_up_function
sys.addaudithook(hide_kernel_files)
sys.platform = "darwin"
