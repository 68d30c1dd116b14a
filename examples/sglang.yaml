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
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang, modelcache.dev/inject: "true"}
      annotations: {modelcache.dev/models: qwen3}
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: server
          image: lmsysorg/sglang:latest
          command: [python3, -m, sglang.launch_server]
          args: [--model-path=/mnt/models/qwen3, --served-model-name=qwen3, --host=0.0.0.0, --port=30000]
          ports: [{containerPort: 30000}]
          readinessProbe: {httpGet: {path: /health, port: 30000}}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
