import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import support
from support import JFEAT, ROOT, TINY_FLAGS, finish, start

AWKWARD = ["two words", "it's", '"$HOME"; `id` *', "", "a\nb", "--flag"]
ECHO = [
    sys.executable,
    "-c",
    "import json, os, sys; print(json.dumps([os.environ['JFEAT_COORDINATOR'], sys.argv[1:]]))",
]


def test_shell_scripts_are_clean():
    shellcheck = shutil.which(
        "shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    )
    if not shellcheck:
        pytest.skip("needs shellcheck")
    finish(start(shellcheck, ROOT / ".ci/run", *ROOT.glob("launch/*.sh")))


def test_local_processes_get_their_arguments_and_a_failure_is_reported():
    launcher = [sys.executable, ROOT / "launch/local.py", "-n"]
    address, arguments = json.loads(finish(start(*launcher, 1, "--", *ECHO, *AWKWARD)))
    assert (address.split(":")[0], arguments) == ("127.0.0.1", AWKWARD)
    finish(start(*launcher, 2, "--", "bash", "-c", "exit $((7 * JFEAT_PROCESS))"), 7)


def test_the_tpu_launcher_with_a_stand_in_gcloud(tmp_path):
    (tmp_path / "jfeat/.venv/bin").mkdir(parents=True)
    (tmp_path / "jfeat/.venv/bin/activate").touch()
    gcloud = tmp_path / "gcloud"
    gcloud.write_text(
        f'#!/bin/bash\ncd {tmp_path}\necho "${{@:1:5}} ${{@:7}}" > called\n'
        'exec bash -c "${6#--command=}"\n'
    )
    gcloud.chmod(0o755)
    path, script = f"{tmp_path}:{os.environ['PATH']}", ROOT / "launch/tpu.sh"
    printed = finish(start(script, "--dry-run", "pod", "zone-a", *ECHO, *AWKWARD, PATH=path))
    assert not (tmp_path / "called").exists()
    for command in ([script, "pod", "zone-a", *ECHO, *AWKWARD], ["bash", "-c", printed]):
        assert json.loads(finish(start(*command, PATH=path))) == ["auto", AWKWARD]
    assert (
        tmp_path / "called"
    ).read_text() == "compute tpus tpu-vm ssh pod --zone=zone-a --worker=all\n"


@pytest.mark.parametrize(
    ("work", "restarts", "requeued"),
    [(":", 1, True), (":", 2, False), ('echo 1 > "$JFEAT_PROGRESS"', 9, True)],
)
def test_a_slurm_job_is_requeued_only_while_it_advances(work, restarts, requeued, tmp_path):
    stand_ins = {
        "srun": f'echo "$2"; {work}; kill -USR1 $PPID; sleep 0.5; exit 143',
        "scancel": ":",
        "scontrol": 'echo "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NUM_NODES": 1, "NTASKS": 2, "CPUS_ON_NODE": 16}
    env = {f"SLURM_{name}": value for name, value in (job | {"RESTART_COUNT": restarts}).items()}
    path = f"{tmp_path}:{os.environ['PATH']}"
    output = finish(start(ROOT / "launch/slurm.sh", "true", PATH=path, **env), 143)
    assert "--cpus-per-task=8" in output
    assert ("requeue 7" in output) == requeued


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """A one-node cluster on loopback, from the slurm-wlm and munge packages."""
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs Slurm's daemons, and root")
    home = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    host = socket.gethostname()
    if not socket.gethostbyname(host).startswith("127."):
        pytest.skip("Slurm listens on the host name's address, which must be loopback")
    settings = f"""ClusterName=test SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={ports[0]} SlurmdPort={ports[1]}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={home}/munge,cred_expire=5 SlurmUser=root
        StateSaveLocation={home} SlurmdSpoolDir={home}/spool
        SlurmctldPidFile={home}/c.pid SlurmdPidFile={home}/d.pid
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
        SchedulerParameters=sched_interval=1
        SlurmdParameters=config_overrides ReturnToService=2""".split()
    settings += [
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName=all Nodes=ALL Default=YES",
    ]
    (home / "slurm.conf").write_text("\n".join(settings) + "\n")
    (home / "key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    files = [
        f"--{name}={home}/{file}"
        for name, file in (
            ("socket", "munge"),
            ("key-file", "key"),
            ("pid-file", "m.pid"),
            ("seed-file", "seed"),
        )
    ]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
    try:
        wait_for((home / "munge").exists, 20)
        daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        wait_for(lambda: "idle" in subprocess.getoutput("sinfo -h -o %t"), 60)
        yield
    finally:
        subprocess.run(["scancel", "--me"])
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


@pytest.mark.slow
def test_a_slurm_job_stops_requeues_and_resumes(slurm, folder, tmp_path):
    out, log = tmp_path / "a run's folder", tmp_path / "log"
    train = [*JFEAT, "train", folder, "--out", out, *TINY_FLAGS, "--layers.0.iterations=60"]
    job = finish(
        start(
            "sbatch",
            "--parsable",
            "--ntasks=2",
            f"--output={log}",
            ROOT / "launch/slurm.sh",
            *train,
        )
    ).strip()
    wait_for((out / "metrics.jsonl").exists)
    finish(start("scancel", "--batch", "--signal=USR1", job))  # what the time limit sends

    def completed():
        state = subprocess.getoutput(f"scontrol show job {job}")
        # Slurm pauses after a requeue, and a job that is hurried does not always start.
        return "Restarts=1" in state and "COMPLETED" in state

    wait_for(completed)
    assert "stopped at a checkpoint" in log.read_text()
    assert "resuming" in log.read_text()
    assert len(support.objectives(out)) == 63


@pytest.mark.slow
def test_a_slurm_array_shares_out_a_sweep(slurm, folder, tmp_path):
    (tmp_path / "s.toml").write_text(
        f'sources = "{folder}"\nseeds = [0, 1]\n[[settings.layers]]\n'
        "crops = 256\ncells = 16\ngroups = 4\niterations = 2\n"
    )
    sweep = [*JFEAT, "sweep", tmp_path / "s.toml", "--out", tmp_path / "runs"]
    options = ["--wait", "--array=0-1", f"--output={tmp_path}/%a.log"]
    finish(start("sbatch", *options, ROOT / "launch/slurm.sh", *sweep))
    runs = sorted(path.parent.name for path in tmp_path.glob("runs/*/model.safetensors"))
    assert runs == ["seed=0", "seed=1"]
    for task in (0, 1):
        log = (tmp_path / f"{task}.log").read_text()
        assert [name for name in runs if name in log] == [runs[task]]
