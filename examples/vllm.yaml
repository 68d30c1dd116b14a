# vLLM finds the model by its name on the Hub, with no network.
apiVersion: modelcache.dev/v1alpha1
kind: CachedModel
metadata: {name: qwen3}
spec:
  source: hf://Qwen/Qwen3-8B
  nodeGroups: [h100]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  # On a new node, the download counts against this deadline.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm, modelcache.dev/inject: "true"}
      annotations:
        modelcache.dev/models: qwen3
        modelcache.dev/compile-cache: "true"
        modelcache.dev/hold-revision: "true"
        modelcache.dev/prepull: "true"
    spec:
      # A Service named vllm would set VLLM_PORT, which the server reads as a setting of its own.
      enableServiceLinks: false
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: server
          image: vllm/vllm-openai:latest
          command: [vllm, serve]
          # Offline, vLLM would name the model after its snapshot's path, which changes with each commit.
          args: [Qwen/Qwen3-8B, --served-model-name=Qwen/Qwen3-8B, --port=8000]
          ports: [{containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
