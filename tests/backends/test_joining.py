"""Ranks that srun or mpirun start, and ranks that do not join, fail or hang."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from mindtrain import MindtrainError
from mindtrain.backends import nvidia
from mindtrain.backends.devices import find_device
from mindtrain.backends.launcher import Launch
from mindtrain.backends.schedulers import adopt_scheduler_variables
from tests.launching import Job, free_port
from tests.support import ROOT, SMALL, flags, series

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "big3,gpu[08-09,14]",
    "SLURM_NTASKS": "11",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_TASK_PID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[08-09,14]",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
}
SBATCH = {name: value for name, value in SRUN.items() if "STEP" not in name}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
ALONE = (0, 1, 0, 1, "")


def open_mpi(*place):
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return dict(zip(names, map(str, place), strict=True))


@pytest.fixture
def adopt(monkeypatch):
    def launch(variables):
        monkeypatch.setattr(os, "environ", dict(variables))
        adopt_scheduler_variables()
        return Launch.detect()

    return launch


@pytest.mark.parametrize(
    ("variables", "place", "first_host"),
    [
        (SRUN, (9, 11, 1, 3, "srun"), "gpu08"),
        (SRUN | {"PMI_RANK": "9", "PMI_SIZE": "11"}, (9, 11, 1, 3, "srun"), "gpu08"),
        (SRUN | {"MASTER_ADDR": "fast"}, (9, 11, 1, 3, "srun"), "fast"),
        (SRUN | open_mpi(2, 4, 0, 2), (2, 4, 0, 2, "mpirun"), "big3"),
        (open_mpi(1, 2, 1, 2), (1, 2, 1, 2, "mpirun"), "127.0.0.1"),
        (HYDRA | {"MASTER_ADDR": "first"}, (3, 4, 1, 2, "mpirun"), "first"),
        (SBATCH, ALONE, None),
        (SRUN | {"WORLD_SIZE": "1"}, ALONE, None),
        (SRUN | {"SLURM_PTY_PORT": "5", "SLURM_PROCID": "0"}, ALONE, None),
        (
            SRUN | {"RANK": "1", "WORLD_SIZE": "2", "CROSS_SIZE": "1"},
            (1, 2, 0, 2, "deepspeed"),
            None,
        ),
    ],
)
def test_a_task_finds_its_place(adopt, variables, place, first_host):
    assert adopt(variables) == Launch(*place)
    assert os.environ.get("MASTER_ADDR") == first_host


@pytest.mark.parametrize(
    ("variables", "cure"),
    [
        (HYDRA, "-genv MASTER_ADDR"),
        (open_mpi(0, 4, 0, 2), "-x MASTER_ADDR"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "Set RANK, WORLD_SIZE"),
    ],
)
def test_tasks_that_cannot_find_one_another_are_refused(adopt, variables, cure):
    with pytest.raises(MindtrainError, match=cure):
        adopt(variables)


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 1)])
def test_a_task_takes_its_own_card(adopt, monkeypatch, visible, index):
    monkeypatch.setattr(nvidia, "count_cards", lambda: visible)
    monkeypatch.setattr(nvidia, "find_obstacle", lambda _: None)
    assert find_device("auto", adopt(SRUN)) == torch.device("cuda", index)


@pytest.fixture
def jobs(corpus, tmp_path):
    """Runs jobs side by side. Each is a list of its ranks' variables, with None for no rank."""

    def run(timeout=4, **variables_by_job):
        ranks, names = [], []
        for job, variables in variables_by_job.items():
            words = ["fit", *flags(**SMALL, data=corpus, out_dir=tmp_path / job, batch_size=2)]
            words += flags(rank_timeout=timeout, callbacks="tests.backends.failing_rank.Fault")
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            for rank, own in enumerate(variables):
                if own is not None:
                    place = open_mpi(rank, len(variables), rank, len(variables))
                    line = [*words, *own.get("FLAGS", "").split()]
                    ranks.append((line, shared | place | own, f"{tmp_path}/{job}{rank}.log"))
                    names.append((job, rank))
        # torch asks a name server about each connection, and a lost answer costs it 5 s.
        no_lookups = {"RES_OPTIONS": "attempts:0"}
        out, _ = Job(
            sys.executable, "-m", "tests.backends.forked_ranks", json.dumps(ranks), env=no_lookups
        ).finish()
        return {
            (job, rank): SimpleNamespace(
                status=status, said=(tmp_path / f"{job}{rank}.log").read_text()
            )
            for (job, rank), status in zip(names, json.loads(out), strict=True)
        }

    return run


@pytest.fixture
def taken_ports():
    """Of two other programs: one says nothing, and one hangs up."""
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as curt,
    ):
        threading.Thread(target=curt.serve_forever, daemon=True).start()
        yield str(silent.getsockname()[1]), str(curt.server_address[1])
        curt.shutdown()


@pytest.mark.slow
def test_the_rank_at_fault_is_named_by_all_and_long_work_is_no_fault(
    jobs, fit, taken_ports, tmp_path
):
    single = fit("single", batch_size=4)
    ended = jobs(
        killed=[{}, {}, {"FAULT": "kill"}],
        stopped=[{"FAULT": "stop"}, {}],
        stuck=[{}, {}, {"FAULT": "hang"}],
        sending=[{"FAULT": "hang", "SEND": "1"}, {"SEND": "1"}, {"SEND": "1"}],
        shared=[{"FAULT": "shared error"}] * 2,
        absent=[{}, {}, None],
        headless=[None, {}],
        unanswered=[None, {"MASTER_PORT": taken_ports[0]}],
        dismissed=[None, {"MASTER_PORT": taken_ports[1]}],
        occupied=[{"MASTER_PORT": taken_ports[0]}, None],
        miswired=[{}, {"GLOO_SOCKET_IFNAME": "nope0"}],
        sweep=[{}, {"FLAGS": "--lr 0.1"}],
        slow=[{"FAULT": "long work"}, {}],
    )
    host = socket.gethostname()
    expected = {
        ("killed", 0, 1): f"rank 2 on {host} has failed",
        ("stopped", 1): f"rank 0 on {host} has not answered for 4 s",
        ("stuck", 0, 1, 2): f"rank 2 on {host} hangs",
        ("stuck", 2): "in on_step\n    signal.pause()",
        ("sending", 0, 1, 2): f"rank 0 on {host} hangs",
        ("sending", 0): "in on_step\n    signal.pause()",
        ("shared", 0): "no-such-run",
        ("absent", 0, 1): "rank 2 of 3 did not join",
        ("headless", 1): "rank 0 does not answer at 127.0.0.1",
        ("unanswered", 1): f"rank 0 does not answer at 127.0.0.1:{taken_ports[0]}",
        ("dismissed", 1): f"rank 0 does not answer at 127.0.0.1:{taken_ports[1]}",
        ("miswired", 0): "Set GLOO_SOCKET_IFNAME",
        ("miswired", 1): "GLOO_SOCKET_IFNAME names nope0",
    }
    for (job, *ranks), text in expected.items():
        for end in (ended[job, rank] for rank in ranks):
            assert end.status == 1 and text in end.said and "Traceback" not in end.said, end.said
    assert ended["occupied", 0].status == 2
    assert f"Rank 0 cannot listen at 127.0.0.1:{taken_ports[0]}" in ended["occupied", 0].said
    assert "different settings" in ended["sweep", 0].said
    assert [ended["slow", rank].status for rank in (0, 1)] == [0, 0], ended["slow", 0].said
    assert series(tmp_path / "slow", "loss") == pytest.approx(series(single, "loss"), abs=1e-4)


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["mpirun.openmpi", "mpirun.mpich", "srun"])
def test_the_real_launchers_tasks_train_one_run(launcher, corpus, fit, tmp_path):
    if not shutil.which(launcher):
        pytest.skip(f"needs {launcher}")
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
    words = flags(**SMALL, data=corpus, out_dir=tmp_path / "run", batch_size=4, zero_stage=1)
    Job(launcher, "-n", 2, sys.executable, "-m", "mindtrain", "fit", *words, env=env).finish()
    assert series(tmp_path / "run", "loss") == pytest.approx(series(fit("one"), "loss"), abs=1e-4)


@pytest.fixture
def checkout(tmp_path):
    """The launch scripts, with the environment that runs the tests and nothing to set up."""
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    (tmp_path / "launch/setup.sh").write_text("#!/bin/sh\n")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    return tmp_path


# Each host has its own network and name. As on Debian, the first one's name is loopback to itself.
TWO_HOSTS = """
set -e
unset GLOO_SOCKET_IFNAME
export NODES=2 RANKS=${RANKS:-1} MASTER_ADDR=first
set_up='hostname $1; echo "127.0.0.1 localhost $1" > hosts-$1; echo "$3" >> hosts-$1
  mount --bind hosts-$1 /etc/hosts
  until ip link set wire-$1 up 2>/dev/null; do sleep 0.05; done
  ip link set lo up; ip addr add $2/24 dev wire-$1'
unshare -nmu sh -ec "touch ready; $set_up"'; shift 3; NODE_RANK=1 exec launch/nodes.sh "$@"' \
  sh second 10.9.0.2 "10.9.0.1 first" "$@" &
until [ -e ready ]; do sleep 0.05; done
ip link add name wire-first type veth peer name wire-second netns $!
sh -ec "$set_up" sh first 10.9.0.1 "10.9.0.2 second"
NODE_RANK=0 launch/nodes.sh "$@"
wait $!
"""


@pytest.fixture
def two_hosts(checkout):
    enter = ["unshare", "-rnmu", "sh", "-c"]
    trial = "ip link add name one type veth peer name two && mount --bind /etc/hosts /etc/hosts"
    if not shutil.which("unshare") or subprocess.run([*enter, trial]).returncode:
        pytest.skip("needs `unshare`, `ip` and the right to make network namespaces")
    return lambda *words, **env: Job(*enter, TWO_HOSTS, "sh", *words, cwd=checkout, env=env)


@pytest.mark.slow
def test_two_hosts_train_one_run_with_hybrid_sharding(two_hosts, corpus, fit, tmp_path):
    recipe = {"model": "tiny-moe", "train_steps": 6, "grad_clip": 0.5}
    words = flags(**SMALL | recipe, data=corpus, out_dir="run", batch_size=1, grad_accum=2)
    _, said = two_hosts(*words, "--hybrid-shard", RANKS="2").finish()
    assert "2 replica(s) × 2 shard(s)" in said
    single = fit("single", **recipe)
    for key in ("loss", "grad_norm", "val_loss"):
        assert series(tmp_path / "run", key) == pytest.approx(series(single, key), abs=1e-4)


@pytest.mark.soak
def test_a_host_that_goes_without_closing_its_sockets_is_named(two_hosts, corpus):
    words = flags(**SMALL, data=corpus, callbacks="tests.backends.failing_rank.Fault")
    _, said = two_hosts(*words, "--rank-timeout", 8, FAULT="unplug").finish(succeeds=False)
    assert "rank 0: error: stopping, as rank 1 on second has not answered for 8 s" in said
