# A GGUF repository has many quantisations, and the model takes one.
apiVersion: modelcache.dev/v1alpha1
kind: CachedModel
metadata: {name: qwen3-gguf}
spec:
  source: hf://Qwen/Qwen3-8B-GGUF
  include: ["*Q4_K_M.gguf"]
  nodeGroups: [h100]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: llama-cpp}
spec:
  selector:
    matchLabels: {app: llama-cpp}
  template:
    metadata:
      labels: {app: llama-cpp, modelcache.dev/inject: "true"}
      annotations: {modelcache.dev/models: qwen3-gguf}
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: server
          image: ghcr.io/ggml-org/llama.cpp:server-cuda
          args: [--model, /mnt/models/qwen3-gguf/Qwen3-8B-Q4_K_M.gguf, --host, 0.0.0.0, --n-gpu-layers, "99"]
          ports: [{containerPort: 8080}]
          readinessProbe: {httpGet: {path: /health, port: 8080}}
          resources: {limits: {nvidia.com/gpu: 1}}
