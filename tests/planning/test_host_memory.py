import json

import psutil
import pytest

from mindtrain.backends import host_memory
from mindtrain.backends.host_memory import room_in_cgroups
from mindtrain.config.schema import Config
from mindtrain.errors import ConfigError
from mindtrain.planning.host import host_shortage, node_bytes
from mindtrain.training.assembly import plans
from tests.planning.test_plan import plan_of
from tests.support import command


def v2(folder, limit, used, active=0, inactive=0):
    statistics = f"anon 5\nfile 999\nshmem 7\nactive_file {active}\ninactive_file {inactive}"
    files = {"memory.max": limit, "memory.current": used, "memory.stat": statistics}
    return {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}


def v1(folder, limit, used, cached):
    statistics = f"inactive_file 1\ntotal_active_file 0\ntotal_inactive_file {cached}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": statistics}
    return {f"sys/fs/cgroup/memory/{folder}/memory.{name}": text for name, text in files.items()}


MACHINES = {
    "container": ("0::/", v2("", 1000, 700, 100, 50), 450),
    "slurm": (
        "0::/job_7/step_0/task:1",
        v2("job_7", 1000, 900) | v2("job_7/step_0", 800, 300) | v2("job_7/step_0/task:1", "max", 9),
        100,
    ),
    "slurm v1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/",
        v1("slurm", 2**63 - 4096, 5000, 0)
        | v1("slurm/job_7", 1000, 600, 200)
        | v1("other", 1, 0, 0),
        600,
    ),
    "container v1, under the host's path": ("4:memory:/docker/abc", v1("", 1000, 300, 0), 700),
    "over its limit": ("0::/", v2("", 1000, 1200), 0),
    "no limit": ("0::/user", v2("user", "max", 700), None),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_free_memory_is_the_least_room_in_any_enclosing_cgroup(tmp_path, machine):
    groups, files, expected = MACHINES[machine]
    assert list(room_in_cgroups(tmp_path)) == []
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert min(room_in_cgroups(tmp_path), default=None) == expected


def test_a_budget_refuses_what_the_host_cannot_hold(monkeypatch):
    plan = plan_of(devices=2, offload="all")
    needed, asked = node_bytes(plan), Config().changed("memory", budget="8GiB")
    assert needed >= 16 * plan.model.count_parameters()
    assert not host_shortage(plan.with_settings(offload="none"), 0)
    monkeypatch.setattr(host_memory, "room_in_cgroups", lambda _: [needed])
    assert plans.fit_to_budget(asked, plan, 2**33)[0].settings.offload == "all"
    monkeypatch.setattr(host_memory, "room_in_cgroups", lambda _: [needed - 1])
    with pytest.raises(ConfigError, match=r"2 rank\(s\) need .* leave out --offload"):
        plans.fit_to_budget(asked, plan, 2**33)


def test_the_plan_for_a_named_card_only_warns_of_this_host(capsys, monkeypatch):
    monkeypatch.setattr(host_memory, "room_in_cgroups", lambda _: [2**20])
    line = "plan --model tiny --offload all --card 3090 --memory-budget auto --json"
    _, out, said = command(capsys, *line.split())
    assert json.loads(out)["fits"]
    assert "If the card is in this machine: The host's memory will not do" in said


def test_a_model_beyond_all_of_the_machine_is_refused_before_it_is_allocated(fit, monkeypatch):
    memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(total=1000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap._replace(total=0))
    with pytest.raises(ConfigError, match="Choose a smaller --model"):
        fit(device="cpu")
