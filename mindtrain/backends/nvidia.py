"""NVIDIA cards as the system sees them: why torch cannot use one, and which build of it could.

Only the standard library is imported, as launch/setup.sh runs this before it installs anything.
"""

import csv
import os
import platform
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Capability = tuple[int, int]

GOING_ON = "To go on without the card, add --device cpu."
_ROOT = Path("/")
_SMI_SECONDS = 15
_PCI_VENDOR, _PCI_DISPLAY_CLASS = "0x10de", "0x03"
# By CUDA's major version. A driver also runs the later minor versions.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_torch_warnings: list[str] = []  # it gives each only once in a process


@dataclass(frozen=True)
class Card:
    name: str
    capability: Capability | None = None


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...] = ()
    driver: int | None = None  # its branch, such as 580
    fault: str | None = None  # what keeps every build of torch from the cards, and the cure


@dataclass(frozen=True)
class Build:
    name: str
    oldest_driver: int
    x86: str
    arm: str
    only_torch: str | None = None

    def has_kernels(self, card: Card) -> bool:
        on_arm = platform.machine().lower() in ("aarch64", "arm64")
        architectures = [f"sm_{number}" for number in (self.arm if on_arm else self.x86).split()]
        return card.capability is None or has_kernels(architectures, card.capability)

    @property
    def is_default(self) -> bool:
        """Whether a plain pip install gets it. On Windows that gets a CPU build."""
        return self == BUILDS[0] and sys.platform == "linux"


# The best first, from the support matrix in PyTorch's RELEASE.md for torch 2.11 to 2.14.
BUILDS = (
    Build("cu130", 580, x86="75 80 86 90 100 120", arm="80 90 100 110 120"),
    Build("cu126", 525, x86="50 60 70 75 80 86 90", arm="80 90"),
    Build("cu128", 570, x86="75 80 86 90 100 120", arm="80 90 100 120", only_torch="2.11.0"),
)


@dataclass(frozen=True)
class Obstacle:
    message: str
    cured_by: Build | None = None


def has_kernels(architectures: Iterable[str], capability: Capability) -> bool:
    """A binary runs on the later cards of its major version, and PTX on all later cards."""
    for architecture in architectures:
        if parts := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture):
            built_for = (int(parts[2]), int(parts[3]))
            if parts[4] == "a":  # for that one card
                reaches = built_for == capability
            else:
                reaches = built_for[0] == capability[0] or (parts[1], parts[4]) == ("compute", "")
            if reaches and built_for <= capability:
                return True
    return False


def choose_build(machine: Machine) -> Build | None:
    """Of those that the driver runs, one for every card, or else one for the newest card."""
    driver = machine.driver
    builds = [build for build in BUILDS if driver is None or driver >= build.oldest_driver]
    for cards in (machine.cards, [_newest(machine.cards)]):
        for build in builds:
            if all(map(build.has_kernels, cards)):
                return build
    return None


def _newest(cards: Sequence[Card]) -> Card:
    return max(cards, key=lambda card: card.capability or (0, 0))


def inspect_machine() -> Machine:
    """It has no cards where CUDA_VISIBLE_DEVICES hides them all."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if first in ("", "NoDevFiles") or first.startswith("-"):  # the second is Slurm's
        return Machine()
    answered, output = _ask_smi("name,driver_version,compute_cap")
    if not answered and "compute_cap" in output:  # an old driver lacks this field
        answered, output = _ask_smi("name,driver_version")
    rows = csv.reader(output.splitlines() if answered else [], skipinitialspace=True)
    if listed := [row for row in rows if len(row) > 1 and _branch(row[1])]:
        cards = tuple(Card(row[0], _capability(row[-1]) if row[2:] else None) for row in listed)
        return Machine(cards, _branch(listed[0][1]))
    return _inspect_pci(output)


def _ask_smi(fields: str) -> tuple[bool, str]:
    # WSL leaves its copy off the PATH under sudo and ssh.
    program = shutil.which("nvidia-smi") or shutil.which(_ROOT / "usr/lib/wsl/lib/nvidia-smi")
    if program is None:
        return False, ""
    try:
        process = subprocess.Popen(
            [program, f"--query-gpu={fields}", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        return False, str(error)
    try:
        output = process.communicate(timeout=_SMI_SECONDS)[0]
    except subprocess.TimeoutExpired:
        process.kill()  # with no wait: one that is stuck in the driver never ends
        return False, f"no answer in {_SMI_SECONDS} s"
    return process.returncode == 0, output.strip()


def _branch(version: str) -> int | None:
    return int(parts[1]) if (parts := re.match(r"(\d+)\.\d", version)) else None


def _capability(text: str) -> Capability | None:
    return (int(parts[1]), int(parts[2])) if (parts := re.match(r"(\d+)\.(\d)", text)) else None


def _inspect_pci(complaint: str) -> Machine:
    """`complaint` is what nvidia-smi said, if it is installed."""
    cards = []
    for device in sorted(_ROOT.glob("sys/bus/pci/devices/*")):
        is_display = _read(device / "class").startswith(_PCI_DISPLAY_CLASS)
        given_to_guest = (device / "driver").resolve().name == "vfio-pci"
        if _read(device / "vendor") == _PCI_VENDOR and is_display and not given_to_guest:
            about = _read(_ROOT / "proc/driver/nvidia/gpus" / device.name / "information")
            model = re.search(r"Model:\s*(.+)", about)
            unnamed = f"NVIDIA card 10de:{_read(device / 'device')[2:]} at PCI {device.name}"
            cards.append(Card(model[1] if model else unnamed))
    driver, fault = _branch(_read(_ROOT / "sys/module/nvidia/version")), None
    if "version mismatch" in complaint:
        cards = cards or [Card("NVIDIA card")]
        fault = (
            "the loaded driver and its libraries differ in version, as they do after an update. "
            "Restart the machine."
        )
    elif driver is None and (_ROOT / "sys/module/nouveau").exists():
        fault = f"its driver is nouveau, which has no CUDA. {_install_driver()}"
    elif driver is None:
        fault = f"no NVIDIA driver is loaded. {_install_driver()}"
    elif _in_container() and not any(_ROOT.glob("dev/nvidia[0-9]*")):
        fault = (
            "this container was started without it. Install the NVIDIA Container Toolkit, and "
            "start the container with --gpus all."
        )
    elif complaint:
        fault = (
            f"nvidia-smi fails too ({complaint.splitlines()[0]}). In a cluster job, ask for a "
            "GPU. Elsewhere, restart the container or the machine."
        )
    return Machine(tuple(cards), driver, fault) if cards else Machine()


def _install_driver() -> str:
    return f"Install NVIDIA's driver, {BUILDS[0].oldest_driver} or newer, and restart the machine."


def _in_container() -> bool:
    marked = any((_ROOT / name).exists() for name in (".dockerenv", "run/.containerenv"))
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def count_cards() -> int:
    """Those that torch sees. Its warning is kept for the error, or each rank would print it."""
    import torch

    with warnings.catch_warnings(record=True, action="always") as said:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    _torch_warnings.extend(str(w.message).partition(" (Triggered")[0].strip() for w in said or [])
    return count


def find_obstacle(indices: Iterable[int] | None = None) -> Obstacle | None:
    """What keeps torch from a card that is present. `indices` are those to use; default: all."""
    import torch

    if count := count_cards():
        return _missing_kernels([i for i in indices or range(count) if i < count], count)
    machine = inspect_machine()
    if not machine.cards:
        return None
    start = f"torch {torch.__version__} cannot use the {_names(machine.cards)}:"
    cuda = torch.version.cuda
    if machine.fault:
        build = choose_build(machine)
        also = f" This torch is a CPU build too. {_cure(machine, build)}" if cuda is None else ""
        return Obstacle(f"{start} {machine.fault}{also}")
    needed = _OLDEST_DRIVER.get(int(cuda.split(".")[0]), 0) if cuda else 0
    if cuda is None:
        cause = f"it is a {'ROCm' if torch.version.hip else 'CPU'} build."
    elif machine.driver and machine.driver < needed:
        cause = f"it is built for CUDA {cuda}, which needs driver {needed}, not {machine.driver}."
    else:
        return Obstacle(f"{start} {_unexplained()}")
    build = choose_build(machine)
    return Obstacle(f"{start} {cause} {_cure(machine, build)}", build)


def _missing_kernels(indices: list[int], count: int) -> Obstacle | None:
    import torch

    if torch.version.cuda is None or not (architectures := torch.cuda.get_arch_list()):
        return None
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same, and goes on
        found = {i: torch.cuda.get_device_capability(i) for i in indices}
    if not (lacking := [i for i in indices if not has_kernels(architectures, found[i])]):
        return None
    cards = tuple(Card(torch.cuda.get_device_name(i), found[i]) for i in lacking)
    machine = Machine(cards, inspect_machine().driver)
    build, (major, minor) = choose_build(machine), found[lacking[0]]
    others = " CUDA_VISIBLE_DEVICES chooses other cards." if count > len(lacking) else ""
    return Obstacle(
        f"torch {torch.__version__} cannot use the {_names(cards)}: it has no kernels for "
        f"sm_{major}{minor}, only for {', '.join(architectures)}.{others} {_cure(machine, build)}",
        build,
    )


def _unexplained() -> str:
    said = f" ({_torch_warnings[0]})" if _torch_warnings else ""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA finds no card{said}. Check CUDA_VISIBLE_DEVICES={visible} by nvidia-smi -L."
    return f"CUDA does not start{said}. Restart the machine, or install the driver again."


def _names(cards: Iterable[Card]) -> str:
    return " and ".join(dict.fromkeys(card.name for card in cards))


def _cure(machine: Machine, build: Build | None) -> str:
    import torch

    if build is None:
        return _without_build(machine)
    version = build.only_torch or re.split(r"\+|\.dev|a|rc", torch.__version__)[0]
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if build.is_default:
        command = f"{python} -m pip install --force-reinstall torch=={version}"
    else:
        command = (
            f"pip install uv && uv pip install --python {python} --reinstall "
            f"--torch-backend={build.name} torch=={version}"
        )
    return f"Install a build that can, by launch/setup.sh in a checkout, or by:\n  {command}"


def _without_build(machine: Machine) -> str:
    builds = [build for build in BUILDS if build.has_kernels(_newest(machine.cards))]
    if not builds:
        return "No build of torch 2.11 to 2.14 has kernels for this card."
    oldest = min(build.oldest_driver for build in builds)
    return (
        f"Only a driver update helps: on this card every build of torch needs driver {oldest} or "
        f"newer, and this is {machine.driver}."
    )


def main(tested_torch: str) -> None:
    """For launch/setup.sh. Prints a build, torch's version for it, and `install` or `keep`.

    It prints nothing where there is no card, or no build would help.
    """
    machine = inspect_machine()
    if not machine.cards:
        return
    build = choose_build(machine)
    if machine.fault or build is None:
        why = machine.fault or f"it is not supported as it is. {_without_build(machine)}"
        print(f"torch will not run on the {_names(machine.cards)}: {why}", file=sys.stderr)
    if build is None or (machine.fault and machine.driver is None):
        return
    try:
        obstacle = find_obstacle()
        # Among mixed cards, some may be beyond the chosen build too.
        install = obstacle is not None and obstacle.cured_by == build
    except (ImportError, OSError):
        install = not build.is_default
    name = "default" if build.is_default else build.name
    print(name, build.only_torch or tested_torch, "install" if install else "keep")


if __name__ == "__main__":
    main(*sys.argv[1:])
