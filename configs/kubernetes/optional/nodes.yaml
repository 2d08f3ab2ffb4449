# Lets the controller see which nodes are cordoned, and move its replicas off them. It takes a
# cluster's administrator. Put the job's namespace in the binding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: titan-elastic-list-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: titan-elastic-list-nodes-llama
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: titan-elastic-list-nodes
subjects:
  - kind: ServiceAccount
    name: titan-elastic-controller
    namespace: llama
