"""Finds workers among the pods of a Deployment or a Job, and deletes lost ones to get others."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import Launcher, LauncherError, Request, WorkerAddress
from titan_elastic.ipc.journal import Retirement

# Monarch's KubernetesJob is of no use here: it has fixed ports and plain TCP.

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The name of the container port on which a worker listens. Users' manifests have it.
_PORT_NAME = "door"
_LIST_SECONDS = 2.0
_NODES_SECONDS = 15.0
# A container that waits for one of these is on its way.
_ORDINARY_WAITS = "ContainerCreating", "PodInitializing"
_TIMEOUT_SECONDS = (3.0, 10.0)  # To connect, and to read.
# A Deployment replaces a pod as soon as it is terminating, so nothing waits for the kubelet. With 0
# the pod would vanish at once, and its successor could be put on the dead node that it left free.
_GRACE_SECONDS = 1


class _Refused(LauncherError):
    """The API server answered with an HTTP error status."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


class Kubernetes(Launcher):
    """Offers the pods that `fault_tolerance.kubernetes_selector` selects.

    It gives no host back: a deleted pod would only be replaced.
    """

    knows_deadlines = True

    def __init__(self, request: Request) -> None:
        self._selector = request.kubernetes_selector.strip()
        if not self._selector:
            raise ConfigError(
                "fault_tolerance.kubernetes_selector is empty, which selects every pod. "
                'Name the workers\' label, such as "app=titan-elastic-worker"'
            )
        settings, self._namespace = _find_cluster()
        settings.retries = 0  # The controller tries again itself.
        self._api = client.CoreV1Api(client.ApiClient(settings))
        self._listing: list[WorkerAddress] | LauncherError = []
        self._next_listing = self._next_node_listing = 0.0
        self._cordoned: set[str] = set()
        # By a worker's key, the name of the Job that owns its pod.
        self._jobs: dict[str, str] = {}
        self._found_any = False
        self._discarded: set[WorkerAddress] = set()
        self._to_delete: set[WorkerAddress] = set()
        self._check_access()

    def resize(self, count: int, held: int) -> str:
        if count == held:
            return ""
        return (
            f"the job needs {count} worker pods, plus any on quarantined or drained nodes: "
            f"kubectl -n {self._namespace} scale deployment NAME "
            f"--replicas={count}"
        )

    def poll(self) -> list[WorkerAddress]:
        if time.monotonic() >= self._next_listing:
            for worker in list(self._to_delete):
                # `discard` has reported it, and it must not hide the other workers.
                with contextlib.suppress(LauncherError):
                    self._delete_pod_of(worker)
            try:
                self._listing = self._list_workers()
            except LauncherError as error:
                self._listing = error
            self._next_listing = time.monotonic() + _LIST_SECONDS
        if isinstance(self._listing, LauncherError):
            raise self._listing.with_traceback(None)
        return [worker for worker in self._listing if worker not in self._discarded]

    def warned(self, address: WorkerAddress) -> None:
        self._next_listing = 0.0

    def discard(self, address: WorkerAddress, avoid: bool) -> None:
        if not avoid and (job := self._jobs.get(address.key)):
            self._check_survives_a_loss(job)
        self._discarded.add(address)
        # A pod that stays keeps its node full, so that no other worker is put there.
        if not avoid:
            self._to_delete.add(address)
            self._delete_pod_of(address)

    def close(self) -> None:
        """Closes the connections. The Deployment is the user's, and serves the next controller."""
        self._api.api_client.rest_client.pool_manager.clear()

    def _check_access(self) -> None:
        """Raises `ConfigError` if the selector is malformed or a right on pods is missing."""
        try:
            self._pods()
            # Better to learn of a missing right now than at the first lost node.
            self._delete("titan-elastic-access-check", uid="none", dry_run="All")
        except _Refused as error:
            if error.status == HTTPStatus.BAD_REQUEST:
                raise ConfigError(f"fault_tolerance.kubernetes_selector: {error}") from None
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise ConfigError(str(error)) from None
        except LauncherError:
            pass  # The outage may end. Until then `poll` reports it.

    def _list_workers(self) -> list[WorkerAddress]:
        pods = self._pods()
        workers = [worker for pod in pods if (worker := _worker_address(pod))]
        self._found_any |= bool(workers)
        self._list_cordoned_nodes()
        self.notices = {_key(pod): notice for pod in pods if (notice := self._notice(pod))}
        self.problems = sorted(set(filter(None, map(_why_waiting, pods))))
        self._jobs = {
            _key(pod): owner["name"]
            for pod in pods
            for owner in pod["metadata"].get("ownerReferences", [])
            if owner["kind"] == "Job" and "deletionTimestamp" not in pod["metadata"]
        }
        # Until a worker has been seen, an empty list may well be a mistake that waiting won't mend.
        if not self._found_any and not any(map(_port, pods)):
            raise LauncherError(
                f"no pod in namespace {self._namespace} matches {self._selector!r} and has a "
                f"container port named {_PORT_NAME!r}. Apply the workers' Deployment, or correct "
                "fault_tolerance.kubernetes_selector"
            )
        return workers

    def _notice(self, pod: dict[str, Any]) -> Retirement | None:
        metadata = pod["metadata"]
        if killed_at := metadata.get("deletionTimestamp"):
            return Retirement("preempted", False, datetime.fromisoformat(killed_at).timestamp())
        if pod["spec"].get("nodeName") in self._cordoned:
            return Retirement("drained", avoid=False, may_stay=True)
        return None

    def _list_cordoned_nodes(self) -> None:
        if time.monotonic() >= self._next_node_listing:
            self._next_node_listing = time.monotonic() + _NODES_SECONDS
            with contextlib.suppress(LauncherError):  # The right to list nodes is optional.
                nodes = self._call_api(
                    "list nodes", self._api.list_node, field_selector="spec.unschedulable=true"
                )
                self._cordoned = {node["metadata"]["name"] for node in nodes["items"] or []}

    def _check_survives_a_loss(self, name: str) -> None:
        """Raises LauncherError if the loss of one pod may fail that Job, and so end all others."""
        read = client.BatchV1Api(self._api.api_client).read_namespaced_job
        job = self._call_in_namespace("get jobs", read, name=name)
        if job["spec"].get("backoffLimit", 0) <= job.get("status", {}).get("failed", 0):
            raise LauncherError(
                f"a lost worker's pod is not deleted, since that would fail the Job {name}. Give "
                "it a backoffLimitPerIndex, as in configs/kubernetes/jobset"
            )

    def _pods(self) -> list[dict[str, Any]]:
        call = self._api.list_namespaced_pod
        return (
            self._call_in_namespace("list pods", call, label_selector=self._selector)["items"] or []
        )

    def _delete_pod_of(self, worker: WorkerAddress) -> None:
        name, _, uid = worker.key.partition("/")
        self._delete(name, uid)
        self._to_delete.discard(worker)

    def _delete(self, name: str, uid: str, dry_run: str | None = None) -> None:
        body = client.V1DeleteOptions(
            grace_period_seconds=_GRACE_SECONDS,
            preconditions=client.V1Preconditions(uid=uid),
            dry_run=[dry_run] if dry_run else None,
        )
        try:
            self._call_in_namespace(
                "delete pods", self._api.delete_namespaced_pod, name=name, body=body
            )
        except _Refused as error:
            # Either way that pod is gone. A conflict means that another now has its name.
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def _call_in_namespace(self, what: str, call: Callable[..., Any], **arguments: Any) -> Any:
        what = f"{what} in namespace {self._namespace}"
        return self._call_api(what, call, namespace=self._namespace, **arguments)

    def _call_api(self, what: str, call: Callable[..., Any], **arguments: Any) -> Any:
        failure = f"cannot {what}"
        try:
            # Plain JSON: the client's models are slow to build, and refuse what they do not know.
            response = call(_preload_content=False, _request_timeout=_TIMEOUT_SECONDS, **arguments)
            if response.status < HTTPStatus.MULTIPLE_CHOICES:
                return json.loads(response.data)
            status, text = response.status, _explain(response.status, response.data)
        except client.ApiException as error:
            status = error.status or 0
            text = _explain(status, error.body or error.reason)
        except (HTTPError, OSError, ValueError, config.ConfigException) as error:
            server = self._api.api_client.configuration.host
            raise LauncherError(f"{failure}: {server}: {_root_cause(error)}") from None
        raise _Refused(f"{failure}: {text}", status)


def _find_cluster() -> tuple[client.Configuration, str]:
    """Returns the settings for reaching the API server, and our namespace."""
    settings = client.Configuration()
    with contextlib.suppress(config.ConfigException, OSError):
        config.load_incluster_config(settings)
        return settings, _NAMESPACE_FILE.read_text().strip()
    path = os.environ.get("KUBECONFIG") or "~/.kube/config"
    settings = client.Configuration()
    try:
        config.load_kube_config(path, client_configuration=settings, persist_config=False)
        _, current = config.list_kube_config_contexts(path)
        return settings, current["context"].get("namespace") or "default"
    except Exception as error:  # A malformed file raises whatever the client trips over.
        raise ConfigError(
            f'fault_tolerance.launcher is "kubernetes", but this is no pod with a ServiceAccount '
            f"token, and {path} names no cluster ({error}). Run the controller as in "
            "configs/kubernetes/controller.yaml, or set KUBECONFIG"
        ) from None


def _port(pod: dict[str, Any]) -> int | None:
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", []))
    return next((port["containerPort"] for port in ports if port.get("name") == _PORT_NAME), None)


def _worker_address(pod: dict[str, Any]) -> WorkerAddress | None:
    """Returns where a pod's worker listens, or None if the pod is not running or is no worker."""
    metadata, status = pod["metadata"], pod.get("status", {})
    if status.get("phase") != "Running" or metadata.get("deletionTimestamp"):
        return None
    port, address = _port(pod), status.get("podIP")
    if not (port and address):
        return None
    return WorkerAddress(pod["spec"]["nodeName"], address, port, _key(pod))


def _key(pod: dict[str, Any]) -> str:
    return f"{pod['metadata']['name']}/{pod['metadata']['uid']}"


def _why_waiting(pod: dict[str, Any]) -> str:
    """Returns the scheduler's or the kubelet's reason why a pod does not start, if it has one."""
    status = pod.get("status", {})
    reasons = [
        each
        for each in status.get("conditions", [])
        if (each["type"], each["status"]) == ("PodScheduled", "False")
    ]
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting")
        reasons += [waiting] if waiting and waiting.get("reason") not in _ORDINARY_WAITS else []
    if not reasons or "deletionTimestamp" in pod["metadata"]:
        return ""
    texts = reasons[0].get("reason"), reasons[0].get("message")
    return ": ".join(filter(None, ["a worker's pod does not start", *texts]))


def _explain(status: int, body: str | bytes | None) -> str:
    """Returns the API server's error message, with advice if it is about access."""
    try:
        text = str(json.loads(body or "")["message"])
    except (ValueError, LookupError, TypeError):  # A proxy's page, say.
        text = f"HTTP status {status}" if status else str(body)
    if status == HTTPStatus.UNAUTHORIZED:
        return f"{text}. Renew the credentials in KUBECONFIG, or the pod's ServiceAccount"
    if status == HTTPStatus.FORBIDDEN:
        return f"{text}. Apply configs/kubernetes/access.yaml there, and use its ServiceAccount"
    return text


def _root_cause(error: BaseException) -> BaseException:
    """Returns the innermost error.

    urllib3's wrappers print object addresses, which would make each failure look new.
    """
    while error.__cause__:
        error = error.__cause__
    return error
