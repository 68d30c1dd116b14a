apiVersion: v2
name: modelcache
description: Verified model weights on every node that needs them
type: application
version: 0.1.0
appVersion: 0.1.0
# Service-account tokens name their node from 1.30 on.
kubeVersion: ">=1.30.0-0"
keywords: [cache, gpu, inference, models]
