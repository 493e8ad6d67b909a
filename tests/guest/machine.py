"""An emulated Debian with systemd and cgroup v2, for what must not be tried on the machine that runs tests."""

import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

HERE = Path(__file__).parent
CHECKOUT = HERE.parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "pytest-isolate-guests"
TOOLS = ("mmdebstrap", "mkfs.ext4", "qemu-system-x86_64")
PACKAGES = [
    *("linux-image-amd64", "systemd-sysv", "udev", "dbus", "dbus-user-session", "libpam-systemd"),
    *("login", "passwd", "mount", "sudo", "procps", "python3", "docker.io", "apparmor", "libseccomp2"),
]
# Debian 13 ships Docker's client apart from its daemon.
MORE_PACKAGES = {"bookworm": [], "trixie": ["docker-cli"]}
UNIT = """\
[Unit]
After=multi-user.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
OOMPolicy=continue
ExecStart=/usr/bin/python3 /opt/scenarios.py {names}
StandardOutput=file:/dev/ttyS1
[Install]
WantedBy=graphical.target
"""


def run(*command):
    subprocess.run([str(word) for word in command], check=True, stdin=subprocess.DEVNULL)


def base_system(release):
    packages = ",".join(PACKAGES + MORE_PACKAGES[release])
    root = CACHE / f"{release}-{zlib.crc32(packages.encode()):08x}"
    if not root.exists():
        draft = CACHE / f"{release}.draft"
        shutil.rmtree(draft, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        options = ("--variant=apt", "--dpkgopt=force-unsafe-io", f"--include={packages}")
        run("unshare", "--mount", "mmdebstrap", *options, release, draft)
        for user in ("lingering", "plain"):
            run("chroot", draft, "useradd", "--create-home", user)
        (draft / "var/lib/systemd/linger").mkdir(parents=True, exist_ok=True)
        (draft / "var/lib/systemd/linger/lingering").touch()
        (draft / "etc/modules-load.d/overlay.conf").write_text("overlay\n")
        draft.rename(root)
    return root


def play(release, names, scratch):
    """Boot once with the checkout installed, and return what each scenario recorded."""
    root = scratch / "root"
    run("cp", "--archive", base_system(release), root)
    (packages,) = root.glob("usr/local/lib/python3*/dist-packages")
    install = (sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", packages)
    run(*install, CHECKOUT, "pytest-xdist")
    run("chroot", root, "python3", "-m", "compileall", "-q", Path("/", packages.relative_to(root)))
    for script in ("scenarios.py", "in_container.py"):
        shutil.copy(HERE / script, root / "opt")
    # The scenarios that need Docker start it.
    run(
        "systemctl",
        f"--root={root}",
        "--quiet",
        "mask",
        "docker.service",
        "docker.socket",
        "containerd.service",
    )
    (root / "etc/systemd/system/scenarios.service").write_text(UNIT.format(names=" ".join(names)))
    run("systemctl", f"--root={root}", "--quiet", "enable", "scenarios.service")
    disk, output = scratch / "disk", scratch / "output"
    run("mkfs.ext4", "-q", "-d", root, disk, "3G")
    (kernel,), (initrd,) = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
    run(
        *(
            "timeout",
            "40m",
            "qemu-system-x86_64",
            "-m",
            "1536",
            "-nodefaults",
            "-display",
            "none",
            "-no-reboot",
        ),
        *("-kernel", kernel, "-initrd", initrd, "-drive", f"file={disk},format=raw,if=virtio"),
        *("-append", "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off"),
        *("-serial", f"file:{scratch}/console", "-serial", f"file:{output}"),
    )
    shutil.rmtree(root)
    disk.unlink()
    lines = output.read_text(errors="replace").splitlines()
    return dict(json.loads(line) for line in lines if line.startswith('["'))
