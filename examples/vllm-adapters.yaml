# vLLM loads each LoRA adapter of a collection at the first request for its name. Add one while the server runs:
#   kubectl modelcache push ./sql-lora --name sql --group h100 --collection adapters
apiVersion: modelcache.dev/v1alpha1
kind: CachedModel
metadata: {name: qwen3}
spec:
  source: hf://Qwen/Qwen3-8B
  nodeGroups: [h100]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-adapters}
spec:
  # On a new node, the download counts against this deadline.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: vllm-adapters}
  template:
    metadata:
      labels: {app: vllm-adapters, modelcache.dev/inject: "true"}
      annotations:
        # vLLM compares an adapter's base_model_name_or_path with its model argument, and would replace a Hub name by
        # a snapshot's path. So the argument is a relative path that is spelled like that name.
        modelcache.dev/models: qwen3:/models/Qwen/Qwen3-8B
        modelcache.dev/collections: adapters
        modelcache.dev/compile-cache: "true"
        modelcache.dev/hold-revision: "true"
        modelcache.dev/prepull: "true"
    spec:
      enableServiceLinks: false
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: server
          image: vllm/vllm-openai:latest
          workingDir: /models
          command: [vllm, serve]
          args: [Qwen/Qwen3-8B, --enable-lora, --port=8000]
          env:
            - {name: VLLM_LORA_RESOLVER_CACHE_DIR, value: /mnt/models/adapters}
            # This also opens the routes that load and unload adapters. Keep untrusted callers from them.
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "true"}
          ports: [{containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 5}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
