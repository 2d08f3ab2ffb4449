# What the controller may do, and who may reach the job's pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: titan-elastic-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: titan-elastic-controller
rules:
  # RBAC cannot narrow this to a label, so give the job a namespace of its own.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
  # It deletes a lost pod of a Job only if the Job survives that.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: titan-elastic-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: titan-elastic-controller
subjects:
  - kind: ServiceAccount
    name: titan-elastic-controller
---
# The collectives have no authentication, and the job's ports are picked at run time.
# Egress stays open, for the API server and streamed data.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: titan-elastic
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: titan-elastic
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: titan-elastic
    # Prometheus, if the job sets prometheus_port = 9464. Name the namespace in which yours runs.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 9464
