"""The manifests and the launcher against a real API server. Local processes stand in for pods."""

import json
import signal
import socket
import subprocess
import sys
import time
import tomllib
from urllib.error import HTTPError

import pytest
import yaml
from harness import DETERMINISTIC, ROOT, clean_run, wait_until
from kube_cluster import (
    JOBSET,
    MANIFESTS,
    PROGRAMS,
    WORKERS,
    Cluster,
    Kubelets,
    Namespace,
    command_of,
    free_ports,
)

from titan_elastic.adapters.titan import layout
from titan_elastic.adapters.titan_0_2.job import load
from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import DEFAULT_PORT, LauncherError, Request
from titan_elastic.job.spec import JobSource

pytest.importorskip("kubernetes", reason="the extra `kubernetes` is not installed")

from kubernetes.config import incluster_config

from titan_elastic.controller.launchers import kubernetes

TOML = ROOT / "configs" / "llama3_8b_mi355_kubernetes.toml"
JOBSET_SCHEMA = ROOT.parent / "shared" / "jobset" / "jobset.x-k8s.io_jobsets.yaml"
LONG = DETERMINISTIC | {"training.steps": 100}
AWKWARD = """it's a "run" for $HOME, $(POD_IP) and $$"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if missing := [name for name, path in PROGRAMS.items() if not path]:
        pytest.skip(f"{', '.join(missing)} not found; run .ci/kubernetes")
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    """The tests may themselves run in a pod, or for a user who has a cluster."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("TITAN_ELASTIC_CREDENTIALS", str(tmp_path / "credentials"))


@pytest.fixture
def namespace(cluster, monkeypatch, no_other_cluster):
    namespace = Namespace(cluster)
    monkeypatch.setenv("KUBECONFIG", str(namespace.kubeconfig))
    return namespace


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """Makes launchers that ask the server at each poll."""
    monkeypatch.setattr(kubernetes, "_LIST_SECONDS", 0)

    def make(selector=WORKERS):
        return kubernetes.Kubernetes(Request(tmp_path, AWKWARD, 2, [], "127.0.0.1", [], selector))

    return make


def names(workers):
    return sorted(worker.name for worker in workers)


def test_the_8b_config_is_valid():
    job = load(JobSource(str(TOML), TOML.read_text(), []))
    assert (job.fault_tolerance.launcher, layout.resolve(job).ranks) == ("kubernetes", 8)


def test_the_manifests_are_accepted_and_fit_the_toml(namespace):
    namespace.kubectl("apply", "--validate=strict", "-f", MANIFESTS)
    job = tomllib.loads(TOML.read_text())
    section = job["fault_tolerance"]
    count = section["group_size"] * section["hosts_per_replica"] + section["spare_hosts"]
    assert count == 32
    wait_until(lambda: len(namespace.pods(section["kubernetes_selector"])) == count, "32 pods")
    [controller] = wait_until(lambda: namespace.pods("app=titan-elastic-controller"), "its pod")
    worker = namespace.pods()[0]

    [container] = worker["spec"]["containers"]
    assert container["resources"]["limits"]["amd.com/gpu"] == str(section["ranks_per_replica"])
    assert container["ports"][0]["containerPort"] == DEFAULT_PORT
    assert container["workingDir"] == controller["spec"]["containers"][0]["workingDir"]
    assert controller["spec"]["serviceAccountName"] == "titan-elastic-controller"
    assert not any("projected" in volume for volume in worker["spec"]["volumes"]), "a token"
    assert not any("$" in word for word in command_of(controller))
    for pod in worker, controller:
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounts = {m["name"]: m["mountPath"] for m in pod["spec"]["containers"][0]["volumeMounts"]}
        assert volumes["credentials"]["secret"]["defaultMode"] == 0o400
        assert job["job"]["dump_folder"].startswith(f"{mounts['shared']}/")

    path = f"/apis/networking.k8s.io/v1/namespaces/{namespace.name}/networkpolicies/titan-elastic"
    policy = namespace.cluster.call("GET", path)["spec"]
    own_pods, prometheus = policy["ingress"]
    assert own_pods == {"from": [{"podSelector": policy["podSelector"]}]}
    assert prometheus["ports"] == [{"protocol": "TCP", "port": section["prometheus_port"]}]
    [(label, value)] = policy["podSelector"]["matchLabels"].items()
    assert len(namespace.pods(f"{label}={value}")) == count + 1


def test_the_service_account_reaches_only_its_own_pods_and_jobs(cluster, namespace):
    def rules(token, where):
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        status = cluster.call("POST", path, {"spec": {"namespace": where}}, token)["status"]
        assert not status["incomplete"]
        return status["resourceRules"] + status["nonResourceRules"]

    namespace.call("POST", "serviceaccounts", {"metadata": {"name": "nobody"}})
    nobody = namespace.call("POST", "serviceaccounts/nobody/token", {})["status"]["token"]

    def beyond_anybodys(where):
        common = rules(nobody, where)
        return [rule for rule in rules(namespace.token, where) if rule not in common]

    role = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "delete"]}
    jobs = {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["get"]}
    assert beyond_anybodys(namespace.name) == [role, jobs]
    assert beyond_anybodys("default") == []
    with pytest.raises(HTTPError, match="403"):
        namespace.call("GET", "secrets", token=namespace.token)


def test_a_toml_comes_back_from_its_config_map_unchanged(namespace, tmp_path):
    text = f"[job]\r\ndescription = '''{AWKWARD} `é` \\n'''\ndump_folder = '/shared/a $b' \n\n"
    path = tmp_path / "it's my $job.toml"
    path.write_bytes(text.encode())
    namespace.kubectl("create", "configmap", "titan-elastic-job", f"--from-file=job.toml={path}")

    assert namespace.call("GET", "configmaps/titan-elastic-job")["data"] == {"job.toml": text}


def test_running_pods_are_workers_and_only_lost_ones_are_deleted(namespace, launcher):
    ours = launcher()
    with pytest.raises(LauncherError, match=r"no pod .* Apply the workers' Deployment"):
        ours.poll()
    namespace.deploy(replicas=5, port=1234)
    namespace.schedule("starting", "127.0.0.2", phase="Pending")
    assert ours.poll() == []
    leaving = namespace.schedule("leaving", "127.0.0.3")
    for number, node in enumerate(["bad", "good", "lost"], start=4):
        namespace.schedule(node, f"127.0.0.{number}")
    namespace.call("DELETE", f"pods/{leaving['metadata']['name']}")

    bad, good, lost = sorted(ours.poll(), key=lambda worker: worker.name)
    assert (good.name, good.address, good.port) == ("good", "127.0.0.5", 1234)
    ours.discard(bad, avoid=True)
    ours.discard(lost, avoid=False)
    assert ours.poll() == [good]
    ours.close()
    assert sorted(namespace.terminating()) == ["leaving", "lost"]
    assert names(launcher().poll()) == ["bad", "good"]


def test_a_pod_that_is_gone_or_only_has_the_same_name_is_not_deleted(namespace, launcher):
    container = {"name": "worker", "image": "none", "ports": [{"name": "door", "containerPort": 1}]}
    pod = {
        "metadata": {"name": "worker-0", "labels": {"app": "titan-elastic-worker"}},
        "spec": {"containers": [container], "serviceAccountName": "titan-elastic-controller"},
    }
    ours = launcher()
    namespace.call("POST", "pods", pod)
    namespace.schedule("first", "127.0.0.2")
    [first] = ours.poll()
    namespace.call("DELETE", "pods/worker-0?gracePeriodSeconds=0")
    ours.discard(first, avoid=False)
    namespace.call("POST", "pods", pod)
    namespace.schedule("second", "127.0.0.2")
    ours.discard(first, avoid=False)

    assert names(ours.poll()) == ["second"]


def test_a_failure_is_reported_and_a_failed_deletion_is_made_up_for(namespace, launcher):
    namespace.deploy(replicas=2, port=1234)
    namespace.schedule("good", "127.0.0.2")
    namespace.schedule("lost", "127.0.0.3")
    ours = launcher()
    good, lost = sorted(ours.poll(), key=lambda worker: worker.name)

    namespace.grant("list")
    with pytest.raises(LauncherError, match="cannot delete pods"):
        ours.discard(lost, avoid=False)
    assert ours.poll() == [good]
    namespace.grant("delete")
    with pytest.raises(LauncherError, match="cannot list pods"):
        ours.poll()
    assert namespace.terminating() == ["lost"]


def test_polls_in_quick_succession_share_one_listing(namespace, launcher, monkeypatch):
    monkeypatch.setattr(kubernetes, "_LIST_SECONDS", 1e6)
    namespace.deploy(replicas=2, port=1234)
    namespace.schedule("early", "127.0.0.2")
    ours = launcher()
    [early] = ours.poll()
    namespace.schedule("late", "127.0.0.3")

    assert ours.poll() == [early]
    ours.discard(early, avoid=False)
    assert ours.poll() == []


def test_in_a_pod_its_own_token_and_namespace_are_used(namespace, launcher, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(namespace.token)
    (tmp_path / "namespace").write_text(namespace.name)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", tmp_path / "token")
    monkeypatch.setattr(
        incluster_config, "SERVICE_CERT_FILENAME", str(namespace.cluster.certificate)
    )
    monkeypatch.setattr(kubernetes, "_NAMESPACE_FILE", tmp_path / "namespace")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(namespace.cluster.port))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    namespace.deploy(replicas=1, port=1234)
    namespace.schedule("node", "127.0.0.2")

    assert names(launcher().poll()) == ["node"]


def test_what_can_never_work_is_refused_with_the_fix(cluster, namespace, launcher, monkeypatch):
    for selector in " ", "app in (":
        with pytest.raises(ConfigError, match="kubernetes_selector"):
            launcher(selector)
    for granted, missing in ("list", "delete"), ("delete", "list"):
        namespace.grant(granted)
        with pytest.raises(ConfigError, match=rf"cannot {missing} pods .* Apply .*access\.yaml"):
            launcher()
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig(namespace.name, "stale")))
    with pytest.raises(ConfigError, match="Renew the credentials"):
        launcher()


@pytest.mark.parametrize("text", [None, "", "{", "a: b", "[1]"])
def test_without_a_usable_kubeconfig_the_error_says_so(launcher, tmp_path, text):
    if text is not None:
        (tmp_path / "absent").write_text(text)
    with pytest.raises(ConfigError, match="or set KUBECONFIG"):
        launcher()


def test_a_server_that_does_not_answer_is_waited_for(cluster, launcher, monkeypatch):
    monkeypatch.setattr(kubernetes, "_TIMEOUT_SECONDS", (0.1, 0.1))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        kubeconfig = cluster.kubeconfig("default", "any", port=silent.getsockname()[1])
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        ours = launcher()
        with pytest.raises(LauncherError, match=r"cannot list pods .* timed out"):
            ours.poll()


@pytest.mark.long
@pytest.mark.skipif(not JOBSET_SCHEMA.exists(), reason=f"JobSet's {JOBSET_SCHEMA} is absent")
def test_the_jobset_is_valid_against_its_schema(cluster, namespace):
    schemas = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    cluster.call("POST", schemas, yaml.safe_load(JOBSET_SCHEMA.read_text()))
    wait_until(lambda: "jobsets" in cluster.kubectl("api-resources", "-oname"), "the schema")
    namespace.kubectl("apply", "--validate=strict", "-f", JOBSET)
    with pytest.raises(AssertionError, match="unknown field"):
        text = JOBSET.read_text().replace("successPolicy", "successRule")
        namespace.kubectl("apply", "--validate=strict", "-f-", input=text)


def test_the_jobsets_pods_pass_as_restricted_and_fit_the_toml(cluster, namespace):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    cluster.call("PATCH", f"/api/v1/namespaces/{namespace.name}", {"metadata": {"labels": labels}})
    jobset, budget = yaml.safe_load_all(JOBSET.read_text())
    for part in jobset["spec"]["replicatedJobs"]:
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": part["name"]}}
        namespace.kubectl(
            "apply", "--validate=strict", "-f-", input=json.dumps(job | part["template"])
        )
    section = tomllib.loads(TOML.read_text())["fault_tolerance"]
    count = section["group_size"] + section["spare_hosts"]
    wait_until(lambda: len(namespace.pods(section["kubernetes_selector"])) == count, "all pods")
    wait_until(lambda: namespace.pods("app=titan-elastic-controller"), "the controller's pod")
    assert budget["spec"]["minAvailable"] == count - 1


def test_deadlines_cordons_and_reasons_come_from_the_cluster(
    cluster, namespace, launcher, monkeypatch
):
    monkeypatch.setattr(kubernetes, "_NODES_SECONDS", 0)
    namespace.deploy(replicas=3, port=1234)
    evicted, _ = namespace.schedule("evicted", "127.0.0.2"), namespace.schedule("old", "127.0.0.3")
    stuck = namespace.schedule("stuck", "127.0.0.4", phase="Pending")["metadata"]["name"]
    waiting = {"name": "worker", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    namespace.call("PATCH", f"pods/{stuck}/status", {"status": {"containerStatuses": [waiting]}})
    node = {"metadata": {"name": "old"}, "spec": {"unschedulable": True}}
    cluster.call("POST", "/api/v1/nodes", node)
    ours = launcher()
    keys = {worker.name: worker.key for worker in ours.poll()}
    assert ours.problems == ["a worker's pod does not start: ImagePullBackOff"]
    assert ours.notices == {}  # It may not list nodes yet.

    text = (MANIFESTS / "optional" / "nodes.yaml").read_text().replace("llama", namespace.name)
    cluster.kubectl("apply", "--validate=strict", "-f-", input=text)
    namespace.call("DELETE", f"pods/{evicted['metadata']['name']}?gracePeriodSeconds=3000")
    wait_until(lambda: ours.poll() and len(ours.notices) == 2, "both notices")
    assert 2000 < ours.notices[keys["evicted"]].deadline - time.time() <= 3000
    assert (ours.notices[keys["old"]].deadline, ours.notices[keys["old"]].may_stay) == (None, True)


def test_a_pod_is_not_deleted_if_that_would_fail_its_job(namespace, launcher):
    namespace.run_workers_of_jobset(1, port=1234, backoffLimitPerIndex=None, backoffLimit=0)
    namespace.schedule("lost", "127.0.0.2")
    ours = launcher()
    [lost] = ours.poll()
    with pytest.raises(LauncherError, match="would fail the Job workers"):
        ours.discard(lost, avoid=False)
    assert (namespace.terminating(), ours.poll()) == ([], [lost])


@pytest.fixture
def training(namespace, start, tmp_path):
    """Starts a job on two workers. Returns it, its kubelets, and a wait in which those work."""
    subprocess.run([sys.executable, "-m", "titan_elastic", "credentials"], check=True)
    kubelets = Kubelets(namespace, start, tmp_path)
    job = start(LONG | {"launcher": "kubernetes", "interface": "lo", "group_size": 2}, paced=True)

    def work_until(condition, what):
        wait_until(lambda: kubelets.work() or condition() or job.process.poll(), what)
        assert job.process.poll() is None, job.console

    return job, kubelets, work_until


def ready_nodes(namespace):
    pods = [pod for pod in namespace.pods() if "deletionTimestamp" not in pod["metadata"]]
    is_ready = {"type": "Ready", "status": "True"}.items()
    return {
        pod["spec"]["nodeName"]
        for pod in pods
        if any(is_ready <= each.items() for each in pod["status"].get("conditions", []))
    }


def check_no_step_is_lost_and_no_checkpoint_read(job):
    job.release().wait()
    assert [event["step"] for event in job.events("step")] == list(range(1, 101))
    assert [event for event in job.events("restored") if event["step"]] == []
    assert job.states() == clean_run(LONG).states()


@pytest.mark.long
def test_a_rolling_restart_of_all_workers_loses_no_step(namespace, training):
    job, kubelets, work_until = training
    namespace.deploy(replicas=2, port=free_ports(1)[0])
    work_until(lambda: len(ready_nodes(namespace)) == 2 and job.events("step"), "both workers")
    namespace.kubectl("rollout", "restart", "deployment/titan-elastic-worker")
    work_until(lambda: kubelets.exit_codes, "the first to leave")

    [last_holder] = set(kubelets.running) & {
        pod["metadata"]["name"]
        for pod in namespace.pods()
        if pod["spec"].get("nodeName") in ("node-2", "node-3")
    }
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": last_holder}}
    with pytest.raises(HTTPError, match="429"):
        namespace.call("POST", f"pods/{last_holder}/eviction?dryRun=All", eviction)
    work_until(lambda: ready_nodes(namespace) == {"node-4", "node-5"}, "the new workers")

    check_no_step_is_lost_and_no_checkpoint_read(job)
    assert job.faults() == [] and kubelets.exit_codes == [-signal.SIGTERM] * 2


@pytest.mark.long
def test_an_indexed_job_replaces_a_lost_pod_and_a_deleted_one(namespace, training):
    job, kubelets, work_until = training
    namespace.run_workers_of_jobset(2, port=free_ports(1)[0])
    work_until(lambda: len(ready_nodes(namespace)) == 2 and job.events("step"), "both workers")
    lost, deleted = kubelets.running
    kubelets.running.pop(lost).kill_all()  # With its node, so that nothing reports the exit.
    work_until(lambda: ready_nodes(namespace) == {"node-3", "node-4"}, "another pod")
    namespace.call("DELETE", f"pods/{deleted}")
    work_until(lambda: ready_nodes(namespace) == {"node-4", "node-5"}, "a second one")

    check_no_step_is_lost_and_no_checkpoint_read(job)
    assert [kind for _, kind in job.faults()] == ["host lost"]


@pytest.mark.soak
def test_a_job_grows_loses_a_worker_and_its_controller_and_ends_as_a_clean_one(namespace, start):
    program = [sys.executable, "-m", "titan_elastic"]
    subprocess.run([*program, "credentials"], check=True)
    namespace.deploy(replicas=1, port=free_ports(1)[0])
    namespace.kubectl("apply", "-f", MANIFESTS / "controller.yaml")
    settings = DETERMINISTIC | {"launcher": "kubernetes", "interface": "lo", "replicas": 1}

    def run_pod(node, address):
        name, *arguments = command_of(namespace.schedule(node, address))
        assert name == "titan-elastic"
        return start(name=node, toml=None, command=[*program, *arguments], arguments=[])

    def run_controller_pod(hold_after):
        """The probe's TOML stands in for that of the ConfigMap."""
        pod = namespace.schedule("cpu", "127.0.0.1", selector="app=titan-elastic-controller")
        command = [*program, *command_of(pod)[1:-1]]
        return pod, start(settings, name=AWKWARD, command=command, hold_after=hold_after)

    pod, job = run_controller_pod(hold_after=3)
    run_pod("node-a", "127.0.0.2")
    job.wait_for_step(3)
    assert "scale deployment NAME --replicas=2" in job.scale(2)
    namespace.kubectl("scale", "deployment", "titan-elastic-worker", "--replicas=2")
    doomed = run_pod("node-b", "127.0.0.3")
    job.hold_after(12)
    assert job.wait_for_step(12)["replicas"] == [0, 1]
    doomed.kill_all()
    job.hold_after(14)
    job.wait_for("host_lost")
    run_pod("node-c", "127.0.0.4")
    job.wait_for("replica_started", lambda event: event["hosts"] == ["node-c"])
    job.hold_after(20)
    job.wait_for_step(20)
    job.kill_all()
    namespace.report_exit(pod, 137)
    pod, evicted = run_controller_pod(hold_after=20)
    evicted.wait_for("adopted", lambda event: not event["interim"])
    evicted.process.terminate()
    namespace.report_exit(pod, evicted.wait(code=3).process.returncode)
    pod, last = run_controller_pod(hold_after=20)
    last.wait_for("adopted", lambda event: not event["interim"])
    last.release().wait()
    namespace.report_exit(pod, 0)
    namespace.kubectl("wait", "--for=condition=complete", "job/titan-elastic-controller")

    assert len(job.events("replica_started")) == 3
    assert namespace.terminating() == ["node-b"]
    assert [event["host"] for event in job.events("host_lost")] == ["node-b"]
    assert sorted(e["host"] for e in job.events("host_joined")) == ["node-a", "node-b", "node-c"]
    assert len(job.events("rejoined")) == 1
    assert job.states() == clean_run(DETERMINISTIC).states()
    assert job.checksum() == clean_run(DETERMINISTIC).checksum()
