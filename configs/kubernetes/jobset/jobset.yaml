# The job in the ConfigMap titan-elastic-job as one JobSet, in place of workers.yaml and
# controller.yaml. No pod runs as root, and all are deleted when training ends.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: titan-elastic
  labels:
    # Kueue holds the JobSet back until there is quota for all its pods. Name your LocalQueue.
    kueue.x-k8s.io/queue-name: training
spec:
  # The JobSet ends with the controller's Job, whether that succeeds or fails.
  successPolicy:
    operator: All
    targetReplicatedJobs: [controller]
  replicatedJobs:
    - name: controller
      template:
        spec:
          completionMode: NonIndexed
          # As in controller.yaml.
          backoffLimit: 6
          podFailurePolicy:
            rules:
              - action: Ignore
                onPodConditions:
                  - type: DisruptionTarget
                    status: "True"
              - action: Ignore
                onExitCodes:
                  containerName: controller
                  operator: In
                  values: [3]
              - action: FailJob
                onExitCodes:
                  containerName: controller
                  operator: In
                  values: [1, 2]
          template:
            metadata:
              labels:
                app: titan-elastic-controller
                app.kubernetes.io/part-of: titan-elastic
            spec:
              serviceAccountName: titan-elastic-controller
              restartPolicy: Never
              enableServiceLinks: false
              shareProcessNamespace: true
              securityContext: &user
                runAsNonRoot: true
                runAsUser: 1000
                runAsGroup: 1000
                fsGroup: 1000
                # Or each new pod would first walk all checkpoints.
                fsGroupChangePolicy: OnRootMismatch
                # Add the ids of the nodes' groups video and render, which own AMD's devices.
                supplementalGroups: [44, 109]
                seccompProfile:
                  type: RuntimeDefault
              initContainers: &copy-credentials
                # A Secret's file belongs to root, and titan-elastic wants one that is only its own.
                - name: credentials
                  image: &image titan-elastic:rocm
                  command: [install, -m, "600", /secret/authority.pem, /credentials]
                  securityContext: &unprivileged
                    allowPrivilegeEscalation: false
                    capabilities:
                      drop: [ALL]
                  volumeMounts:
                    - name: secret
                      mountPath: /secret
                      readOnly: true
                    - &credentials-mount
                      name: credentials
                      mountPath: /credentials
              containers:
                - name: controller
                  image: *image
                  command: [titan-elastic, run, --leave-on-sigterm]
                  args: [/etc/titan-elastic/job/job.toml]
                  workingDir: /opt/titan-elastic
                  env:
                    - &credentials-variable
                      name: TITAN_ELASTIC_CREDENTIALS
                      value: /credentials
                    # The image may not know this user, and torch wants a name and a home.
                    - &name
                      name: USER
                      value: titan
                    - &home
                      name: HOME
                      value: /tmp
                  resources:
                    requests:
                      cpu: "4"
                      memory: 8Gi
                  securityContext: *unprivileged
                  volumeMounts:
                    - *credentials-mount
                    - &shared-mount
                      name: shared
                      mountPath: /shared
                    - name: job
                      mountPath: /etc/titan-elastic/job
                      readOnly: true
              volumes:
                - &shared
                  name: shared
                  persistentVolumeClaim:
                    claimName: titan-elastic-shared
                - &secret
                  name: secret
                  secret:
                    secretName: titan-elastic-credentials
                    defaultMode: 0440
                - &credentials
                  name: credentials
                  emptyDir:
                    medium: Memory
                - name: job
                  configMap:
                    name: titan-elastic-job
    - name: workers
      template:
        spec:
          completionMode: Indexed
          # Both count hosts, spares included.
          parallelism: 32
          completions: 32
          # A lost pod is replaced, and must not fail the others. Add no podFailurePolicy: with one,
          # a pod on a dead node is not replaced until that node is removed.
          backoffLimitPerIndex: 1000
          template:
            metadata:
              labels:
                app: titan-elastic-worker
                app.kubernetes.io/part-of: titan-elastic
            spec:
              automountServiceAccountToken: false
              restartPolicy: Never
              enableServiceLinks: false
              shareProcessNamespace: true
              terminationGracePeriodSeconds: 120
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
              securityContext: *user
              initContainers: *copy-credentials
              containers:
                - name: worker
                  image: *image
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
                    - *credentials-variable
                    - *name
                    - *home
                  ports:
                    - name: door
                      containerPort: 29610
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
                      # Name the resource of your RDMA device plugin. RDMA pins memory, and IPC_LOCK
                      # works only for root, so the nodes' runtime must have no memlock limit.
                      rdma/hca: 1
                  securityContext: *unprivileged
                  volumeMounts:
                    - *credentials-mount
                    - *shared-mount
                    - name: shm
                      mountPath: /dev/shm
              volumes:
                - *shared
                - *secret
                - *credentials
                - name: shm
                  emptyDir:
                    medium: Memory
---
# As in workers.yaml. For a Job's pods it must be a number: one less than the hosts.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: titan-elastic-workers-of-jobset
spec:
  minAvailable: 31
  selector:
    matchLabels:
      app: titan-elastic-worker
