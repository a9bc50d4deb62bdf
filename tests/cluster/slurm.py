"""A Slurm cluster of two nodes with two GPUs each, which runs on 127.0.0.1 from a temporary folder."""

import getpass
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.support.launching import free_port

_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
PROGRAMS = {name: shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")}

_SETTINGS = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/prolog
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=0
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=100000 Gres=gpu:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""
# The nodes share one machine, so the second takes its virtual GPUs 2 and 3.
_PROLOG = """\
#!/bin/sh
[ "$SLURMD_NODENAME" = n1 ] || echo "export CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" | tr 01 23
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wait_until(is_done, explain=lambda: "", seconds=240):
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


@contextmanager
def _daemon(folder, variables, name, *arguments):
    with (folder / "daemons.log").open("ab") as log:
        daemon = subprocess.Popen([PROGRAMS[name], *arguments], env=variables, stdout=log, stderr=log)
    try:
        yield
    finally:
        daemon.terminate()
        daemon.wait(30)


@contextmanager
def cluster(folder):
    """Gives the variables with which Slurm's commands reach this cluster, and no other."""
    ports = set()
    while len(ports) < 3:
        ports.add(free_port())
    (folder / "slurm.conf").write_text(
        _SETTINGS.format(folder=folder, user=getpass.getuser(), ports=[*ports])
    )
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")  # any two devices
    (folder / "prolog").write_text(_PROLOG)
    (folder / "prolog").chmod(0o755)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}
    log = (folder / "daemons.log").read_text
    with ExitStack() as running:

        def start(*command):
            running.enter_context(_daemon(folder, variables, *command))

        def idle_nodes():
            done = subprocess.run(
                ["sinfo", "-hN", "-t", "idle", "-o", "%t"], env=variables, capture_output=True
            )
            return done.stdout.split().count(b"idle")

        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge)
        wait_until((folder / "munge.socket").exists, log, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        wait_until(lambda: idle_nodes() == 2, log, 60)
        try:
            yield {"SLURM_CONF": variables["SLURM_CONF"]}
        finally:
            output("scancel", "--partition=all", env=variables)
            wait_until(lambda: not output("squeue", "-h", env=variables), log, 60)
