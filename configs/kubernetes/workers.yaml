# One worker on each of 32 nodes with 8 AMD GPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: titan-elastic-worker
spec:
  replicas: 32
  # There is no free node to surge onto, so an update takes one worker at a time.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app: titan-elastic-worker
  template:
    metadata:
      labels:
        app: titan-elastic-worker
        app.kubernetes.io/part-of: titan-elastic
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause container becomes process 1, and reaps what killed trainers leave behind.
      shareProcessNamespace: true
      # After SIGTERM, the replica leaves at the end of its step. Keep --grace equal to this.
      terminationGracePeriodSeconds: 120
      # The controller knows a worker by its node's name, so two must not share a node.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: titan-elastic-worker
      tolerations:
        - key: amd.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: worker
          image: titan-elastic:rocm
          command: [titan-elastic, worker, --grace, "120", --ready-file, /tmp/ready]
          args: [--interface, $(POD_IP), --port, "29610", --name, $(NODE_NAME)]
          workingDir: /opt/titan-elastic
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: TITAN_ELASTIC_CREDENTIALS
              value: /etc/titan-elastic/credentials
          ports:
            # The controller finds a worker's port by this name.
            - name: door
              containerPort: 29610
          # A pod is ready once it holds the state, so an update never outruns the heals.
          readinessProbe:
            exec:
              command: [test, -e, /tmp/ready]
            periodSeconds: 2
            failureThreshold: 1
          resources:
            requests:
              cpu: "32"
              memory: 512Gi
            limits:
              amd.com/gpu: 8
              # Name the resource of your RDMA device plugin, or the gradients travel over TCP.
              # rdma/hca: 1
          securityContext:
            allowPrivilegeEscalation: false
            # RDMA pins memory.
            capabilities:
              add: [IPC_LOCK]
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: credentials
              mountPath: /etc/titan-elastic/credentials
              readOnly: true
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: titan-elastic-shared
        - name: credentials
          secret:
            secretName: titan-elastic-credentials
            # Set no fsGroup: it would make the file readable by the group, which is refused.
            defaultMode: 0400
        # RCCL and async checkpoints need far more than a container's 64 MB.
        - name: shm
          emptyDir:
            medium: Memory
---
# A drain takes one worker at a time, and the next only once the job is whole again. So it never
# takes the last that holds the state.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: titan-elastic-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: titan-elastic-worker
