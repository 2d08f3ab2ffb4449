# Holds the tokenizer, logs and checkpoints. Add a storageClassName if the default class cannot be
# mounted by many nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: titan-elastic-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 2Ti
