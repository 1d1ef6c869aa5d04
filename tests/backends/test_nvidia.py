"""Cards that torch cannot use. nvidia-smi, sysfs, pip and uv are stand-ins."""

import os
import shutil
import subprocess
import sys
import time
import warnings

import pytest
import torch

from mindtrain.backends import nvidia
from mindtrain.backends.devices import choose_device
from mindtrain.backends.launcher import Launch
from mindtrain.cli import device_check
from mindtrain.errors import ConfigError
from tests.launching import Job, torchrun
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are Linux's")
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a real card")

RTX_3090, RTX_5090 = "NVIDIA GeForce RTX 3090, {}, 8.6", "NVIDIA GeForce RTX 5090, {}, 12.0"
V100, K80 = "Tesla V100-SXM2-16GB, {}, 7.0", "Tesla K80, {}, 3.7"
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def program(path, body):
    write(path, f"#!/bin/sh\n{body}\n").chmod(0o755)


class Host:
    def __init__(self, root, patch):
        self.root, self.patch = root, patch

    def smi(self, body):
        program(self.root / "bin/nvidia-smi", body)

    def cards(self, driver, *cards):
        self.smi("\n".join(f"echo '{card.format(f'{driver}.54.03')}'" for card in cards))

    def pci(self, vendor="0x10de", kind="0x030000", driver=None):
        device = self.root / "sys/bus/pci/devices/0000:01:00.0"
        for name, text in {"vendor": vendor, "class": kind, "device": "0x2204"}.items():
            write(device / name, text + "\n")
        if driver:
            (device / "driver").symlink_to(self.root / "sys/bus/pci/drivers" / driver)

    def torch(self, cuda, *capabilities):
        self.patch.setattr(torch.version, "cuda", cuda)
        self.patch.setattr(torch, "__version__", "2.13.0+any")
        for name, function in {
            "is_available": lambda: bool(capabilities),
            "device_count": lambda: len(capabilities),
            "get_device_capability": capabilities.__getitem__,
            "get_device_name": "Card {}".format,
            "get_arch_list": lambda: CUDA_13,
            "set_device": lambda index: None,
        }.items():
            self.patch.setattr(torch.cuda, name, function)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(nvidia, "_ROOT", tmp_path)
    monkeypatch.setattr(nvidia, "_torch_warnings", [])
    monkeypatch.setattr(nvidia.platform, "machine", lambda: "x86_64")
    made = Host(tmp_path, monkeypatch)
    made.smi("exit 9")
    return made


def refusal(name="auto", launch=None):
    with pytest.raises(ConfigError, match="add --device cpu") as caught:
        choose_device(name, launch)
    return str(caught.value)


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize(
    ("card", "driver", "cuda", "cause", "cure"),
    [
        (RTX_3090, 580, None, "a CPU build", "pip install --force-reinstall torch==2.13.0"),
        (RTX_3090, 550, None, "a CPU build", "--torch-backend=cu126 torch==2.13.0"),
        (RTX_3090, 575, "13.0", "needs driver 580, not 575", "--torch-backend=cu126"),
        (RTX_3090, 520, "12.6", "needs driver 525, not 520", "Only a driver update helps"),
        (RTX_5090, 570, "13.0", "needs driver 580", "--torch-backend=cu128 torch==2.11.0"),
        (V100, 580, None, "a CPU build", "--torch-backend=cu126"),
        (K80, 470, "13.0", "needs driver 580", "No build of torch"),
    ],
)
def test_the_card_the_cause_and_the_cure_are_named(host, name, card, driver, cuda, cause, cure):
    host.cards(driver, card, card)
    host.torch(cuda)
    said = refusal(name)
    assert said.count(card.split(",")[0]) == 1
    assert cause in said and cure in said


def test_windows_is_not_sent_to_pips_cpu_build(host, monkeypatch):
    host.cards(581, RTX_3090)
    machine = nvidia.inspect_machine()
    monkeypatch.setattr(nvidia, "inspect_machine", lambda: machine)
    host.torch(None)
    monkeypatch.setattr(sys, "platform", "win32")
    assert "--torch-backend=cu130" in refusal()


def test_a_card_without_kernels_stops_every_rank(host, monkeypatch):
    host.cards(580, RTX_3090, V100)
    host.torch("13.0", (8, 6), (7, 0))
    assert choose_device("auto") == torch.device("cuda", 0)
    said = refusal("cuda:1")
    assert "Card 1: it has no kernels for sm_70" in said and "--torch-backend=cu126" in said
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    assert refusal("auto", Launch(0, 2, 0, 2, False)) == said and max(waits, default=0) < 1
    assert refusal("auto", Launch(1, 2, 1, 2, False)) == said and max(waits) > 10


@pytest.mark.parametrize("built", [75, 80, 86, 90, 100, 120])
def test_kernels_reach_the_cards_that_torch_says(built):
    for card in (52, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121):
        expected = card in torch.cuda.DEVICE_REQUIREMENT[built]
        assert nvidia.has_kernels([f"sm_{built}"], divmod(card, 10)) == expected


def test_ptx_reaches_later_cards_and_a_special_binary_only_its_own():
    for architecture, cards in {"compute_90": [90, 100, 103], "sm_100a": [100]}.items():
        reached = [
            c for c in (86, 90, 100, 103) if nvidia.has_kernels([architecture], divmod(c, 10))
        ]
        assert reached == cards


@pytest.mark.parametrize(
    ("smi", "files", "cause"),
    [
        (None, [], "no NVIDIA driver is loaded"),
        (None, ["sys/module/nouveau/x"], "nouveau"),
        (None, ["sys/module/nvidia/version", ".dockerenv"], "--gpus all"),
        (None, ["sys/module/nvidia/version", ".dockerenv", "dev/nvidia3"], "driver 580, not 550"),
        (f"echo '{MISMATCH}'; exit 18", ["sys/module/nvidia/version"], "differ in version"),
        ("echo No devices were found; exit 6", ["sys/module/nvidia/version"], "No devices were"),
        ("exec sleep 60", ["sys/module/nvidia/version"], "no answer"),
    ],
)
def test_without_nvidia_smi_the_pci_list_has_the_card(host, monkeypatch, smi, files, cause):
    monkeypatch.setattr(nvidia, "_SMI_SECONDS", 0.2 if "answer" in cause else 15)
    host.smi(smi) if smi else monkeypatch.setenv("PATH", str(host.root / "nowhere"))
    host.pci()
    host.torch("13.0")
    for file in files:
        write(host.root / file, "550.54.03\n")
    said = refusal()
    assert "NVIDIA card 10de:2204 at PCI 0000:01:00.0" in said and cause in said


def test_an_old_nvidia_smi_and_wsls_are_read(host, monkeypatch):
    program(
        host.root / "usr/lib/wsl/lib/nvidia-smi",
        """case $1 in *compute_cap) echo 'Field "compute_cap" is not a valid field'; exit 2;; esac
        echo 'Tesla T4, 470.82.01'""",
    )
    monkeypatch.setenv("PATH", str(host.root / "nowhere"))
    assert nvidia.inspect_machine() == nvidia.Machine((nvidia.Card("Tesla T4"),), 470)


def test_an_unknown_cause_is_given_in_torchs_words(host, monkeypatch):
    host.cards(580, RTX_3090)
    host.torch("13.0")
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: warnings.warn("Error 802", stacklevel=1)
    )
    assert "(Error 802)" in refusal()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES=7" in refusal()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "visible"), [("cpu", "0"), ("auto", ""), ("auto", "-1")])
def test_a_deliberate_cpu_goes_on_without_a_word(host, monkeypatch, capfd, name, visible):
    host.cards(550, RTX_3090)
    host.torch("13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("too old", stacklevel=1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_device(name).type == "cpu"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "device", [{"vendor": "0x8086"}, {"kind": "0x040300"}, {"driver": "vfio-pci"}]
)
def test_other_pci_devices_are_no_cards(host, device):
    host.pci(**device)
    host.torch(None)
    assert choose_device("auto").type == "cpu"


def test_the_launch_scripts_check_reads_the_config(host, capsys):
    host.cards(580, RTX_3090)
    host.torch(None)
    config = write(host.root / "cpu.yaml", "backend:\n  device: cpu\n")
    assert device_check.main(["--config", str(config)]) == 0
    assert device_check.main(["--config", str(config), "--device", "auto"]) == 2
    assert capsys.readouterr().err.count("RTX 3090") == 1


@without_cuda
@pytest.mark.slow
def test_under_torchrun_it_is_said_once_and_nothing_trains(host):
    host.cards(550, RTX_3090)
    words = ["fit", "--config", "quickstart.yaml", "--out-dir", host.root / "run"]
    job = torchrun(3, "mindtrain", *words, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert job.finish(succeeds=False)[1].count("RTX 3090") == 1
    assert not (host.root / "run").exists()


# A torch that is as able as the build that the stand-in for pip or uv noted.
TORCH = """
import os
from types import SimpleNamespace as Names
build = open(".venv/build").read().strip() if os.path.exists(".venv/build") else None
if build is None:
    raise ImportError
__version__, driver = "2.13.0", int(os.environ["DRIVER"])
version = Names(cuda={"cpu": None, "cu130": "13.0"}.get(build, "12.6"), hip=None)
cuda = Names(
    is_available=lambda: build != "cpu" and driver >= (580 if build == "cu130" else 525),
    device_count=lambda: 1,
    get_device_name=str,
    get_device_capability=lambda _: tuple(map(int, os.environ["CAPABILITY"].split("."))),
    get_arch_list=lambda: ["sm_80", "sm_70" if build == "cu126" else "sm_120"],
)
"""
PIP = """echo "pip $*" >>log
case $* in *force-reinstall*) rm .venv/build;; esac
[ -f .venv/build ] || echo "${PIPS_BUILD:-cu130}" >.venv/build"""
UV = """echo "uv $*" >>log
[ -z "$OFFLINE" ] && echo "$*" | grep -o 'cu1[0-9][0-9]' >.venv/build"""
PLAIN = "pip install --quiet --constraint constraints.txt --editable ."


@pytest.fixture
def checkout(host):
    """Its Python has no site-packages, as before the first install."""
    root = host.root / "checkout"
    shutil.copytree(ROOT / "launch", root / "launch")
    (root / "mindtrain").symlink_to(ROOT / "mindtrain")
    write(root / "setup.cfg", "")
    write(root / "constraints.txt", "torch==2.13.0\ntorchao==0.18.0\n")
    write(root / "torch.py", TORCH)
    program(root / ".venv/bin/python", f'exec "{sys.executable}" -S "$@"')
    program(root / ".venv/bin/pip", PIP)
    program(host.root / "bin/uv", UV)
    return root


@pytest.fixture
def set_up(host, checkout):
    def run(card=None, driver=0, **more):
        """The build that results, the install commands, and what was said."""
        if card:
            host.cards(driver, card)
            more |= {"DRIVER": str(driver), "CAPABILITY": card.split()[-1]}
        log = write(checkout / "log", "")
        said = subprocess.run(
            checkout / "launch/setup.sh", env=os.environ | more, capture_output=True, text=True
        )
        assert said.returncode == 0, said.stderr
        build = (checkout / ".venv/build").read_text().strip()
        return build, log.read_text().splitlines(), said.stderr

    return run


x86_only = pytest.mark.skipif(nvidia.platform.machine() != "x86_64", reason="Arm's builds differ")


@without_cuda
def test_without_a_card_setup_runs_pip_once(set_up):
    assert set_up()[1] == [PLAIN]
    assert set_up()[1:] == ([], "")


@x86_only
@pytest.mark.parametrize(
    ("card", "driver", "build"),
    [(RTX_3090, 580, ""), (RTX_3090, 535, "cu126"), (V100, 580, "cu126"), (RTX_5090, 575, "cu128")],
)
@pytest.mark.parametrize("existing", [None, "cpu", "cu130"])
def test_setup_leaves_a_build_that_runs(set_up, checkout, card, driver, build, existing):
    if existing:
        set_up(CUDA_VISIBLE_DEVICES="", PIPS_BUILD=existing)
    installed, commands, _ = set_up(card, driver)
    assert installed == (build or "cu130")
    if build:
        assert commands[0].endswith(f"={build} torch=={'2.11' if build == 'cu128' else '2.13'}.0")
        assert (checkout / commands[1].split()[4]).read_text() == "torchao==0.18.0\n"
    else:
        assert len(commands) == (existing != "cu130")
    assert set_up(card, driver)[1:] == ([], "")


def test_setup_says_when_only_a_driver_helps(set_up):
    _, commands, said = set_up(RTX_3090, 470)
    assert commands == [PLAIN] and "Only a driver update helps" in said and "driver 525" in said


def test_a_failed_download_leaves_the_cpu_and_is_tried_again(set_up):
    build, _, said = set_up(RTX_3090, 535, OFFLINE="1")
    assert build == "cu130" and "could not be installed" in said
    assert set_up(RTX_3090, 535)[0] == "cu126"


def test_a_pip_that_gives_only_cpu_builds_is_not_asked_for_ever(set_up):
    counts = [len(set_up(RTX_3090, 580, PIPS_BUILD="cpu")[1]) for _ in range(3)]
    assert counts == [1, 1, 0]


@without_cuda
@pytest.mark.slow
@pytest.mark.parametrize("script", ["torchrun", "nodes"])
def test_the_launch_scripts_stop_before_torchrun(host, checkout, script):
    host.cards(550, RTX_3090)
    program(checkout / "launch/setup.sh", "")
    program(checkout / ".venv/bin/python", f'exec "{sys.executable}" "$@"')
    program(checkout / ".venv/bin/torchrun", "echo started")
    env = {"CUDA_VISIBLE_DEVICES": "0", "NODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    out, said = Job(checkout / f"launch/{script}.sh", env=env).finish(succeeds=False)
    assert not out and said.count("RTX 3090") == 1
