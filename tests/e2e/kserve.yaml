apiVersion: serving.kserve.io/v1alpha1
kind: LocalModelNodeGroup
metadata:
  name: workers
spec:
  storageLimit: 1.7T
  persistentVolumeClaimSpec:
    accessModes: [ReadWriteOnce]
  persistentVolumeSpec:
    local:
      path: /srv/models
    nodeAffinity:
      required:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: nvidia.com/gpu-product, operator: In, values: [NVIDIA-A100]}
---
apiVersion: serving.kserve.io/v1alpha1
kind: LocalModelCache
metadata:
  name: llama-3.1
spec:
  sourceModelUri: hf://meta-llama/Llama-3.1-8B:main
  modelSize: 16Gi
  nodeGroups: [workers]
---
apiVersion: serving.kserve.io/v1alpha1
kind: LocalModelNamespaceCache
metadata:
  name: tuned
  namespace: default
  labels: {owner: search}
spec:
  sourceModelUri: s3://models/tuned
  nodeGroups: [workers]
  serviceAccountName: reader
  storage: {key: minio}
  priority: high
---
apiVersion: v1
kind: Secret
metadata:
  name: minio
stringData: {password: hunter2}
