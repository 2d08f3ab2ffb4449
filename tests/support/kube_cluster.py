"""A real Kubernetes control plane on loopback. The tests play its scheduler and kubelets."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import urllib.request

import yaml
from harness import COMMAND, ROOT, TIMEOUT, wait_until

MANIFESTS = ROOT / "configs" / "kubernetes"
JOBSET = MANIFESTS / "jobset" / "jobset.yaml"
ACCOUNT = "titan-elastic-controller"
WORKERS = "app=titan-elastic-worker"

_PATH = f"{ROOT / '.venv' / 'kubernetes' / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
PROGRAMS = {
    name: shutil.which(name, path=_PATH)
    for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
}


_reservations = []


def free_ports(count):
    """Each port stays bound but not listening, so only a server that is given it can take it."""
    for _ in range(count):
        reserved = socket.socket()
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        _reservations.append(reserved)
    return [reserved.getsockname()[1] for reserved in _reservations[-count:]]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.certificate = folder / "server.crt"
        self._etcd_port, self._peer_port, self.port = free_ports(3)
        self._server = f"https://127.0.0.1:{self.port}"
        self._token = secrets.token_hex()
        self._admin = self.kubeconfig("default", self._token)
        # Nothing of the user's, such as a proxy or a kubeconfig, may lead to another cluster.
        self._environment = {"HOME": str(folder)}
        self._processes = {}

    def start(self):
        key, tokens = self.folder / "server.key", self.folder / "tokens.csv"
        request = (
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        files = ["-keyout", key, "-out", self.certificate]
        subprocess.run(
            [PROGRAMS["openssl"], *request.split(), *files], check=True, capture_output=True
        )
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._spawn(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        self._spawn(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",  # The others refuse to advertise loopback.
            tls_cert_file=self.certificate,
            tls_private_key_file=key,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_issuer=self._server,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
        )
        wait_until(self._ready, "the API server")
        self._spawn(
            "kube-controller-manager",
            kubeconfig=self._admin,
            secure_port=0,
            leader_elect="false",
            controllers="deployment,replicaset,job,serviceaccount,disruption",
            kube_api_qps=500,
            kube_api_burst=500,
        )

    def stop(self):
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def _spawn(self, name, **options):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        with (self.folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                [PROGRAMS[name], *flags],
                env=self._environment,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )

    def _ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()
        with contextlib.suppress(OSError):
            return self.call("GET", "/readyz")

    def call(self, method, path, body=None, token=None):
        """As the administrator, unless `token` is another's. Much quicker than kubectl."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self._token}",
            "Content-Type": f"application/{kind}",
        }
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(
                context=ssl.create_default_context(cafile=self.certificate)
            ),
        )
        request = urllib.request.Request(self._server + path, data, headers, method=method)
        with opener.open(request, timeout=TIMEOUT) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else response.read()

    def kubectl(self, *arguments, input=None):
        command = [PROGRAMS["kubectl"], "--kubeconfig", self._admin, *arguments]
        done = subprocess.run(
            command, input=input, env=self._environment, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def kubeconfig(self, namespace, token, port=None):
        cluster = {
            "server": f"https://127.0.0.1:{port or self.port}",
            "certificate-authority": str(self.certificate),
        }
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        content = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(content))
        return path


class Namespace:
    """A fresh namespace with the ServiceAccount and its role."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.name = f"test-{secrets.token_hex(4)}"
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.kubectl("apply", "-f", MANIFESTS / "access.yaml")
        self.token = self.call("POST", f"serviceaccounts/{ACCOUNT}/token", {})["status"]["token"]
        self.kubeconfig = cluster.kubeconfig(self.name, self.token)
        wait_until(lambda: self.allows("list"), "the role to take effect")

    def call(self, method, path, body=None, token=None):
        return self.cluster.call(method, f"/api/v1/namespaces/{self.name}/{path}", body, token)

    def kubectl(self, *arguments, input=None):
        return self.cluster.kubectl("--namespace", self.name, *arguments, input=input)

    def allows(self, verb):
        spec = {"resourceAttributes": {"namespace": self.name, "resource": "pods", "verb": verb}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return self.cluster.call("POST", path, {"spec": spec}, self.token)["status"]["allowed"]

    def grant(self, *verbs):
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.name}/roles/{ACCOUNT}"
        rule = {"apiGroups": [""], "resources": ["pods"], "verbs": verbs}
        self.cluster.call("PATCH", path, {"rules": [rule]})
        wait_until(
            lambda: all(self.allows(verb) == (verb in verbs) for verb in ("list", "delete")),
            "the role to take effect",
        )

    def deploy(self, replicas, port):
        text = (MANIFESTS / "workers.yaml").read_text()
        text = text.replace("replicas: 32", f"replicas: {replicas}").replace("29610", str(port))
        self.kubectl("apply", "-f", "-", input=text)

    def run_workers_of_jobset(self, count, port, **changes):
        """Makes the Job that JobSet's controller would make of the manifest."""
        jobset, _ = yaml.safe_load_all(JOBSET.read_text().replace("29610", str(port)))
        spec = jobset["spec"]["replicatedJobs"][1]["template"]["spec"]
        spec |= {"parallelism": count, "completions": count} | changes
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "workers"}}
        self.kubectl("apply", "--validate=strict", "-f-", input=json.dumps(job | {"spec": spec}))

    def pods(self, selector=WORKERS):
        return self.call("GET", f"pods?labelSelector={selector}")["items"]

    def terminating(self):
        return [p["spec"]["nodeName"] for p in self.pods() if "deletionTimestamp" in p["metadata"]]

    def schedule(self, node, address, phase="Running", selector=WORKERS):
        """Waits for a pod that has no node, and reports it as started on this one."""
        pod = wait_until(
            lambda: next((p for p in self.pods(selector) if "nodeName" not in p["spec"]), None),
            "a new pod",
        )
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": node}}
        self.call("POST", f"pods/{name}/binding", binding)
        status = {"phase": phase, "podIP": address, "podIPs": [{"ip": address}]}
        return self.call("PATCH", f"pods/{name}/status", {"status": status})

    def report_exit(self, pod, code):
        """Reports the end of a pod's container, as its kubelet would."""
        [container] = pod["spec"]["containers"]
        ended = {"name": container["name"], "state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
        self.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status})


class Kubelets:
    """Runs the workers' pods as local processes, each time that `work` is called."""

    def __init__(self, namespace, start, folder):
        self._namespace, self._start, self._folder = namespace, start, folder
        # By a pod's name, its process, and whether it was last reported as ready.
        self.running, self._is_ready, self._is_signalled = {}, {}, set()
        self.exit_codes = []
        self._numbers = itertools.count(2)

    def work(self):
        for pod in self._namespace.pods():
            name = pod["metadata"]["name"]
            if "nodeName" not in pod["spec"] and "deletionTimestamp" not in pod["metadata"]:
                # As if there were no free node, until the one before has left its own.
                if not self._is_signalled & self.running.keys():
                    self._run_next()
            elif worker := self.running.get(name):
                self._look_after(pod, name, worker)

    def _run_next(self):
        number = next(self._numbers)
        pod = self._namespace.schedule(f"node-{number}", f"127.0.0.{number}")
        name = pod["metadata"]["name"]
        words = [word.replace("/tmp/ready", str(self._folder / name)) for word in command_of(pod)]
        options = {"toml": None, "command": [*COMMAND, *words[1:]], "arguments": []}
        self.running[name] = self._start(name=f"worker-{number}", **options)

    def _look_after(self, pod, name, worker):
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if (code := worker.process.poll()) is not None:
            self.exit_codes.append(code)
            self.running.pop(name).kill_all()
            self._namespace.report_exit(pod, 128 - code if code < 0 else code)
            if is_deleted:
                self._namespace.call("DELETE", f"pods/{name}?gracePeriodSeconds=0")
        elif is_deleted and name not in self._is_signalled:
            self._is_signalled.add(name)
            worker.process.terminate()
        elif (is_ready := (self._folder / name).exists()) != self._is_ready.get(name):
            self._is_ready[name] = is_ready
            conditions = [{"type": "Ready", "status": str(is_ready)}]
            self._namespace.call(
                "PATCH", f"pods/{name}/status", {"status": {"conditions": conditions}}
            )


def command_of(pod):
    """The container's command line, with the downward API's values put in as a kubelet would."""
    [container] = pod["spec"]["containers"]
    words = container["command"] + container["args"]
    for variable in container["env"]:
        if "valueFrom" in variable and f"$({variable['name']})" in words:
            part, key = variable["valueFrom"]["fieldRef"]["fieldPath"].split(".")
            words = [word.replace(f"$({variable['name']})", pod[part][key]) for word in words]
    return words
