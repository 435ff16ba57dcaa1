"""Kubernetes and Compose."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.job.merge import merge
from preflight.records.errors import InputError
from preflight.records.units import GiB, MiB
from tests.job.support import config, line_for, origin, values, warnings, write
from tests.support import context_for, overlay, run_preflight, text_of, verdicts

TORCHRUN = ["torchrun", "--nproc_per_node=2", "train.py"]
LOADER = "{train.batch_size: 64, loader.num_workers: 8, loader.sample_shape: [3, 512, 512], loader.dtype: float32}"


def pod_spec(container=None, **spec):
    usual = {"name": "main", "command": TORCHRUN, "resources": {"limits": {"nvidia.com/gpu": 2}}}
    return {"containers": [overlay(usual, container)], **spec}


def thing(kind, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "it"}, **fields}


def manifest(*objects):
    return config("job.yaml", yaml.safe_dump_all(objects))


def pod(container=None, **spec):
    return manifest(thing("Pod", spec=pod_spec(container, **spec)))


def limits(**given):
    return {"resources": {"limits": given}}


def pytorch_job(container, **spec):
    roles = {role: {"template": {"spec": pod_spec(container)}} for role in ("Master", "Worker")}
    roles["Worker"]["replicas"] = 3
    return manifest(thing("PyTorchJob", spec={"pytorchReplicaSpecs": roles, **spec}))


def compose(service, **environment):
    return config("compose.yaml", yaml.safe_dump({"services": {"app": {"image": "x", **service}}}), **environment)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("64Gi", 64 * GiB),
        ("64G", 64 * 10**9),
        ("1.5Ti", 1536 * GiB),
        ("500M", 5 * 10**8),
        ("12e9", 12 * 10**9),
        (GiB, GiB),
    ],
)
def test_kubernetes_sizes(written, size):
    assert pod(limits(memory=written)).value("resources.memory") == size


@pytest.mark.parametrize("written", ["64GB", "64gi", "512m", "$MEMORY"])
def test_a_size_that_kubernetes_would_not_take_is_said(written):
    spec = pod(limits(memory=written))
    assert spec.value("resources.memory") is None
    assert written in warnings(spec)[0]


def test_only_the_limit_caps_memory():
    spec = pod({"resources": {"requests": {"memory": "8Gi", "cpu": "1500m"}}})
    assert values(spec, "resources.memory", "resources.cpus", "resources.gpus") == (None, 1.5, 2)


@pytest.mark.parametrize(
    ("volume", "size"),
    [
        (None, 64 * MiB),
        ({"emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}, 2 * GiB),
        ({"emptyDir": {"medium": "Memory"}}, 16 * GiB),
        ({"hostPath": {"path": "/dev/shm"}}, None),
    ],
)
def test_a_pods_shm(volume, size):
    mounts = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm/"}]} if volume else {}
    spec = pod(limits(memory="16Gi") | mounts, volumes=[{"name": "shm", **(volume or {})}])
    assert spec.value("resources.shm") == size


def test_the_hosts_shm():
    assert pod(hostIPC=True).value("resources.shm") is None


@pytest.mark.parametrize(
    "workload",
    [
        thing("Job", spec={"template": {"spec": pod_spec()}}),
        thing("CronJob", spec={"jobTemplate": {"spec": {"template": {"spec": pod_spec()}}}}),
        thing("JobSet", spec={"replicatedJobs": [{"template": {"spec": {"template": {"spec": pod_spec()}}}}]}),
        thing("List", items=[thing("Pod", spec=pod_spec())]),
        thing("Pod", spec={"containers": [{"name": "sidecar"}, *pod_spec()["containers"]]}),
    ],
)
def test_the_pod_is_found_among_other_objects(workload):
    dashboard = thing("Deployment", spec={"template": {"spec": {"containers": [{"command": ["tensorboard"]}]}}})
    spec = manifest(thing("Service"), dashboard, workload)
    assert (*values(spec, "launch.nproc", "resources.gpus"), spec.scheduler) == (2, 2, "kubernetes")


def test_a_file_without_a_pod_is_refused():
    with pytest.raises(InputError, match="not a training config: it holds no pod, only Service"):
        manifest(thing("Service"))


def test_variables_reach_the_command():
    env = [
        {"name": "GPUS", "value": "2"},
        {"name": "BATCH", "valueFrom": {"configMapKeyRef": {"name": "it", "key": "batch"}}},
        {"name": "NCCL_DEBUG", "value": "INFO"},
        {"name": "NCCL_SOCKET_IFNAME", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
    ]
    script = "pip install x\ntorchrun --nproc_per_node $(GPUS) \\\n  train.py --batch_size ${BATCH}\n"
    container = {"env": env, "command": ["/bin/bash", "-c"], "args": [script]}
    spec = manifest(thing("ConfigMap", data={"batch": "12"}), thing("Pod", spec=pod_spec(container)))
    assert values(spec, "launch.nproc", "train.batch_size", "launch.env") == (2, 12, {"NCCL_DEBUG": "INFO"})


def test_settings_in_variables_are_guesses():
    spec = pod({"env": [{"name": "BATCH_SIZE", "value": "16"}, {"name": "EVAL_BATCH_SIZE", "value": "99"}]})
    assert (spec.value("train.batch_size"), origin(spec, "train.batch_size")) == (16, "guessed")
    assert line_for(spec, "train.batch_size", 8) == '- {name: BATCH_SIZE, value: "8"}'


@pytest.mark.parametrize(
    "container",
    [
        {"command": [*TORCHRUN, "--config", "/etc/job/train.json"]},
        {"command": ["sh", "/etc/job/start.sh"], "workingDir": "/etc/job"},
        {"env": [{"name": "TRAINER_CONFIG", "value": "/etc/job/train.json"}]},
        {"command": None},
    ],
)
def test_a_config_in_a_config_map(container):
    files = {"train.json": '{"batch_size": 5}', "start.sh": "python train.py --config train.json"}
    container |= {"volumeMounts": [{"name": "files", "mountPath": "/etc/job"}]}
    spec = pod_spec(container, volumes=[{"name": "files", "configMap": {"name": "it"}}])
    assert manifest(thing("ConfigMap", data=files), thing("Pod", spec=spec)).value("train.batch_size") == 5


def test_references_that_double_are_refused():
    env = [{"name": "A", "value": "xx"}, *[{"name": "A", "value": "$(A)$(A)"}] * 60]
    with pytest.raises(InputError, match="grow without end"):
        pod({"env": env})


def test_a_pytorch_job_gives_torchrun_its_numbers():
    spec = pytorch_job({"command": ["torchrun", "train.py"]}, nprocPerNode="2")
    assert values(spec, "launch.nproc", "launch.nnodes", "launch.master_addr") == (2, 4, None)
    assert line_for(spec, "launch.nproc", 1) == 'nprocPerNode: "1"'
    assert pytorch_job({"command": ["torchrun", "--nproc=1", "t.py"]}, nprocPerNode="2").value("launch.nproc") == 1
    assert context_for(pytorch_job({"command": ["torchrun", "train.py"]})).job.launch.nproc == 2


def test_a_train_job():
    trainer = {"numNodes": 2, "command": ["torchrun", "t.py"], "resourcesPerNode": {"limits": {"nvidia.com/gpu": 4}}}
    job = context_for(manifest(thing("TrainJob", spec={"trainer": trainer}))).job
    assert (job.launch.nproc, job.launch.nnodes, job.resources.shm) == (4, 2, None)


def test_without_a_launcher_a_rank_per_gpu_is_only_assumed():
    job = context_for(pod({"command": ["python", "train.py"]})).job
    assert (job.launch.nproc, job.is_certain("launch.nproc")) == (2, False)


def test_a_container_without_gpus_is_pointed_out():
    assert "no GPU" in warnings(pod({"resources": None}))[0]
    assert "no GPU" in warnings(compose({"command": TORCHRUN}))[0]


def test_a_pods_limits_are_judged_and_this_machines_hardware_is_not():
    pod(limits(memory="64Gi"))
    write("loader.yaml", LOADER)
    done = run_preflight("--format=json", "--config=job.yaml", "--config=loader.yaml")
    failed = [check for check in json.loads(done.stdout)["checks"] if check["status"] == "fail"]
    assert [check["id"] for check in failed] == ["memory.shm"]
    assert "medium: Memory" in json.dumps(failed)


def test_compose():
    devices = [{"driver": "nvidia", "device_ids": ["0", "3"], "capabilities": ["gpu"]}]
    deploy = {"resources": {"limits": {"memory": "32G", "cpus": "7.5"}, "reservations": {"devices": devices}}}
    service = {"command": "torchrun --nproc_per_node gpu train.py", "shm_size": "2gb", "deploy": deploy}
    spec = compose(service | {"environment": ["NCCL_DEBUG=INFO"], "build": {"shm_size": "9g"}})
    assert values(spec, "resources.memory", "resources.shm", "resources.cpus") == (32 * GiB, 2 * GiB, 7.5)
    assert (context_for(spec).job.launch.nproc, spec.value("launch.env")) == (2, {"NCCL_DEBUG": "INFO"})
    assert line_for(spec, "resources.memory", 48 * GiB) == "deploy: {resources: {limits: {memory: 48g}}}"


@pytest.mark.parametrize(
    ("service", "size"),
    [
        ({}, 64 * MiB),
        ({"shm_size": 268435456}, 256 * MiB),
        ({"shm_size": "1g", "ipc": "host"}, None),
        ({"volumes": ["/dev/shm:/dev/shm"]}, None),
        ({"shm_size": "${SHM:-4g}"}, 4 * GiB),
        ({"shm_size": "${SHM}"}, None),
        ({"extends": {"file": "base.yaml", "service": "base"}}, None),
    ],
)
def test_composes_shm(service, size):
    assert compose(service).value("resources.shm") == size


def test_composes_variables():
    write(".env", "THREE=3 # three\nGPUS=${THREE}\nMEMORY='8g'\n")
    write("train.env", "BATCH=6\n")
    service = {"command": "bash -c 'torchrun --nproc ${GPUS} t.py --batch_size $$BATCH'", "mem_limit": "$MEMORY"}
    spec = compose(service | {"env_file": "train.env"}, MEMORY="9g")
    assert values(spec, "launch.nproc", "train.batch_size", "resources.memory") == (3, 6, 9 * GiB)


def test_the_service_that_trains_is_read_with_what_it_extends():
    write("conf/a.yaml", "batch_size: 7")
    text = """
        services:
          db: {image: postgres, mem_limit: 1g}
          base: {image: x, mem_limit: 20g, gpus: all, volumes: ["./conf:/conf:ro"]}
          job: {extends: base, entrypoint: [torchrun], command: [train.py, --config, /conf/a.yaml]}
    """
    assert values(config("compose.yaml", text), "resources.memory", "train.batch_size") == (20 * GiB, 7)


def test_composes_fix_is_in_its_own_words():
    spec = merge(compose({"command": TORCHRUN, "gpus": "all"}), config("loader.yaml", LOADER))
    verdict = verdicts(spec)["memory.shm"]
    assert verdict.status == "fail"
    assert "shm_size: " in text_of(verdict)


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 10**30, 1.5, "", "²", "$(A)", "${", "'", "/dev/shm", "1e99", "Memory", "-c"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "value", "it"]), inner),
    max_leaves=4,
)
FULL_POD = pod_spec(
    {
        **limits(memory="1Gi", cpu=1),
        "env": [{"name": "A", "value": "1"}],
        "envFrom": [{"configMapRef": {"name": "it"}}],
        "workingDir": "/a",
        "volumeMounts": [{"name": "v", "mountPath": "/dev/shm"}],
    },
    volumes=[{"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}, "configMap": {"name": "it"}}],
)
FULL_SERVICE = {"command": "python t.py", "environment": {"A": "1"}, "env_file": ["a"], "volumes": ["./a:/a"]}
FULL_SERVICE |= {"shm_size": "1g", "cpus": 1, "extends": "a", "gpus": [{"count": 1, "device_ids": ["0"]}]}
SAMPLES = [
    thing("PyTorchJob", spec={"nprocPerNode": 1, "pytorchReplicaSpecs": {"Worker": {"replicas": 1, "spec": FULL_POD}}}),
    {"services": {"a": {"image": "x"}, "b": FULL_SERVICE}},
]


def spoilt(data, value):
    """With one of its parts replaced by junk."""
    if not isinstance(value, dict | list) or not data.draw(st.integers(0, 9)):
        return data.draw(JUNK)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = spoilt(data, value[key])
    return copy


@settings(max_examples=150)
@given(st.sampled_from(SAMPLES), st.data())
def test_any_field_may_hold_anything(sample, data):
    try:
        assert context_for(manifest(spoilt(data, sample))).job.launch.nproc >= 1
    except InputError as error:
        assert str(error).startswith("job.yaml: ")
