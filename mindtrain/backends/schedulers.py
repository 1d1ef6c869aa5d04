"""Tasks of srun and mpirun get the variables that torchrun would have set. Imports no torch."""

import os
import re
import zlib

from mindtrain.errors import ConfigError

STARTED_BY = "MINDTRAIN_LAUNCHER"
_OURS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # MPICH and Intel MPI
_FIRST_PORT, _PORTS = 20000, 9000  # below those that the system and torchrun hand out


def adopt_scheduler_variables() -> None:
    """They stay set, as the process group lasts as long as the process."""
    env = os.environ
    if env.get("WORLD_SIZE") == "1" or ("RANK" in env and "WORLD_SIZE" in env):
        return
    # mpirun comes first: inside a Slurm job, its tasks inherit Slurm's variables too.
    if names := next((n for n in (_OPEN_MPI, _HYDRA) if all(name in env for name in n)), None):
        launcher, place, hosts = "mpirun", [env[name] for name in names], "SLURM_JOB_NODELIST"
    elif "SLURM_STEP_TASKS_PER_NODE" in env:  # a batch script itself has no step
        launcher, place, hosts = "srun", _place_in_slurm_step(), "SLURM_STEP_NODELIST"
    elif int(env.get("PMI_SIZE") or env.get("MV2_COMM_WORLD_SIZE") or 1) > 1:
        raise ConfigError(
            "This launcher starts several tasks, and mindtrain cannot tell which share a host. "
            f"Set {', '.join(_OURS)}, MASTER_ADDR and MASTER_PORT for each, or use torchrun."
        )
    else:
        return
    if place[1] == "1":
        return
    first_host = "127.0.0.1" if place[1] == place[3] else _first_host(env.get(hosts, ""))
    if not (address := env.get("MASTER_ADDR") or first_host):
        raise ConfigError(
            "mpirun does not say which host has rank 0. Name it: `mpirun -x MASTER_ADDR=HOST ...` "
            "with Open MPI, or `mpirun -genv MASTER_ADDR HOST ...` with MPICH or Intel MPI."
        )
    env.update(zip(_OURS, place, strict=True))
    env.update({"MASTER_ADDR": address, STARTED_BY: launcher})
    env.setdefault("MASTER_PORT", str(_port_of_job(launcher)))


def _place_in_slurm_step() -> list[str]:
    env = os.environ
    is_typed_in_a_shell = "SLURM_PTY_PORT" in env and env["SLURM_TASK_PID"] != str(os.getpid())
    if is_typed_in_a_shell and env["SLURM_PROCID"] == "0":  # the step's other shells have ended
        return ["0", "1", "0", "1"]
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    tasks = [count for count, nodes in runs for _ in range(int(nodes or 1))]
    size, local_size = str(sum(map(int, tasks))), tasks[int(env["SLURM_NODEID"])]
    return [env["SLURM_PROCID"], size, env["SLURM_LOCALID"], local_size]


def _first_host(hosts: str) -> str:
    """Of a list such as gpu[08-11,14],big3."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _port_of_job(launcher: str) -> int:
    """All tasks of a job compute the same one, and another job on the host most likely not."""
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID" if launcher == "srun" else "PMIX_NAMESPACE")
    job = " ".join(os.environ.get(name, "") for name in names)
    return _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS
