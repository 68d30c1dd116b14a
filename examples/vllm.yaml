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
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm, modelcache.dev/inject: "true"}
      annotations: {modelcache.dev/models: qwen3}
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: server
          image: vllm/vllm-openai:latest
          command: [vllm, serve, Qwen/Qwen3-8B]
          ports: [{containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
