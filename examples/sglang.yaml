# SGLang is given the model's folder.
apiVersion: modelcache.dev/v1alpha1
kind: CachedModel
metadata: {name: qwen3}
spec:
  source: hf://Qwen/Qwen3-8B
  nodeGroups: [h100]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sglang}
spec:
  # On a new node, the download counts against this deadline.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang, modelcache.dev/inject: "true"}
      annotations:
        modelcache.dev/models: qwen3
        modelcache.dev/compile-cache: "true"
        modelcache.dev/hold-revision: "true"
        modelcache.dev/prepull: "true"
    spec:
      # A Service named sglang would set SGLANG_PORT, which the server reads as a setting of its own.
      enableServiceLinks: false
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: server
          image: lmsysorg/sglang:latest
          command: [sglang, serve]
          args: [--model-path=/mnt/models/qwen3, --served-model-name=qwen3, --host=0.0.0.0, --port=30000]
          ports: [{containerPort: 30000}]
          # /health generates a token. It answers after one second at the soonest, and gives up after 20.
          startupProbe: {httpGet: {path: /health, port: 30000}, timeoutSeconds: 25, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: 30000}, timeoutSeconds: 25}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
