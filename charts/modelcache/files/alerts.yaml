groups:
  - name: modelcache
    rules:
      - alert: ModelcacheNoLeader
        expr: absent(modelcache_leader == 1)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: No control plane leads. Cached models still serve; read the control plane's log.
      - alert: ModelcacheDaemonsAway
        # Each new node is away for a while, so the count alone may never reach zero in a fleet that grows.
        expr: max by (group) (modelcache_daemon_silence_seconds) > 900
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A live node of the group {{ $labels.group }} has had no daemon for 15 minutes; see kubectl get cachenodes.
      - alert: ModelcacheModelsFailing
        expr: max by (reason) (modelcache_model_conditions{condition=~"Stalled|Degraded"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Models fail with {{ $labels.reason }}; see kubectl get cachedmodels -A -o wide.
      - alert: ModelcachePolicyViolated
        expr: max by (reason) (modelcache_model_conditions{condition="PolicyViolated"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Models break a ModelPolicy with {{ $labels.reason }}; see kubectl modelcache inventory -A.
      - alert: ModelcacheOverBudget
        expr: modelcache_space_bytes{kind="excess"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cache on {{ $labels.node }} is beyond its budget, and can evict nothing; see kubectl modelcache ls.
      - alert: ModelcacheDamagedFiles
        expr: sum by (node) (increase(modelcache_failed_checks_total{found_by!="download"}[6h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Cached files on {{ $labels.node }} were damaged. They are repaired by themselves; check that disk.
      - alert: ModelcacheWritableMounts
        expr: max(modelcache_writable_mounts) > 0
        labels: {severity: critical}
        annotations:
          summary: Pods can write to cached models; see kubectl modelcache doctor, and delete them.
      - alert: ModelcachePodsWaitLong
        expr: >-
          sum by (result) (increase(modelcache_pod_wait_seconds_sum[1h]))
          / sum by (result) (increase(modelcache_pod_wait_seconds_count[1h])) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: In the last hour, pods waited over 15 minutes on average after a cache {{ $labels.result }}; see kubectl modelcache why.
