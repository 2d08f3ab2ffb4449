# Runs the job in the ConfigMap titan-elastic-job. Put settings in that TOML and not in `args`,
# where Kubernetes would expand $(NAME) and $$.
apiVersion: batch/v1
kind: Job
metadata:
  name: titan-elastic-controller
spec:
  # A controller that was killed or evicted starts again, and adopts the running job.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # The controller has left a job that goes on.
      - action: Ignore
        onExitCodes:
          operator: In
          values: [3]
      # Training failed for good, or the config was refused. Another try would end the same way.
      - action: FailJob
        onExitCodes:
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
      containers:
        - name: controller
          image: titan-elastic:rocm
          command: [titan-elastic, run, --leave-on-sigterm]
          args: [/etc/titan-elastic/job/job.toml]
          # Trainers start in the same folder on their own pods.
          workingDir: /opt/titan-elastic
          env:
            - name: TITAN_ELASTIC_CREDENTIALS
              value: /etc/titan-elastic/credentials
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: credentials
              mountPath: /etc/titan-elastic/credentials
              readOnly: true
            - name: job
              mountPath: /etc/titan-elastic/job
              readOnly: true
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: titan-elastic-shared
        - name: credentials
          secret:
            secretName: titan-elastic-credentials
            # Set no fsGroup: it would make the file readable by the group, which is refused.
            defaultMode: 0400
        - name: job
          configMap:
            name: titan-elastic-job
