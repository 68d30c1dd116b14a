# The one image of the control plane, the daemons and the Jobs.
image:
  # A released chart names its released image here. From a checkout, build the Dockerfile and name the result.
  repository: modelcache
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent

# Such as [{name: registry}]. Each Secret must be in the release's namespace and in the init namespace.
imagePullSecrets: []

# One CacheNodeGroup for each key, with the value as its spec. See `kubectl explain cachenodegroup.spec`.
#   h100:
#     nodeSelector: {gpu: h100}
#     tolerations: [{key: nvidia.com/gpu, operator: Exists}]
#     storage: {local: {path: /mnt/nvme/modelcache}, limit: 3Ti}
nodeGroups: {}

# Removes the cached files from a group's nodes when the group is deleted, and from all nodes at `helm uninstall`.
purgeOnDelete: false

# A hook fails `helm upgrade` if the first new daemon of a group fails. It waits for up to 4 minutes.
upgradeCheck: true

hub:
  # A mirror of the Hugging Face Hub, for every model whose Secret names no HF_ENDPOINT. It then gets their HF_TOKEN.
  endpoint: ""

# Each daemon answers as HF_ENDPOINT to the pods of its node. Changing these restarts the daemons.
hubEndpoint:
  enabled: false
  # How much of a node's cache its files may take, such as 500Gi or 20%.
  limit: 20%
  # How long a branch's commit, and a token's access, are trusted before the Hub is asked again.
  refreshAfter: 1m
  # How long a token's access is trusted while the Hub is down or throttling.
  tokenGrace: 1h

origins:
  # The only hosts that sources may use, redirects and token services included, such as [huggingface.co, "*.hf.co"].
  # Empty means any. Loopback and link-local addresses are never allowed.
  allowed: []
  # Who may read buckets as the nodes themselves. It applies only to models with no Secret and no ServiceAccount.
  instanceIdentity:
    clusterModels: false
    namespaces: []
  # For lent ServiceAccounts that name none. On EKS and AKS, empty ones are taken from the cluster's token issuer.
  identityDefaults:
    awsRegion: ""
    azureTenantId: ""
    azureAuthorityHost: ""

# For origins alone. The API server, the control plane and peers are always called directly.
proxy:
  https: ""
  http: ""
  # As NO_PROXY, such as .svc,.cluster.local,10.0.0.0/8.
  noProxy: ""
  # If the proxy has a password: a Secret with HTTPS_PROXY and HTTP_PROXY, in the release's and the init namespace.
  existingSecret: ""

# CAs for origins and the proxy, in addition to the public ones. Give one of the two.
extraCAs:
  # Such as --set-file extraCAs.pem=company.pem
  pem: ""
  # A ConfigMap of the release's namespace. After it changes, restart the control plane and the daemons.
  configMap: ""
  key: ca.crt

# The cluster's DNS domain, for the Services' full names in the certificates.
clusterDomain: cluster.local

# error, warn, info or debug.
logLevel: info
# json or text.
logFormat: text

# Each needs its own operator or sidecar in the cluster.
monitoring:
  # A PodMonitor for the control plane and the daemons.
  podMonitor: false
  # A PrometheusRule with the alerts of files/alerts.yaml.
  alerts: false
  # Adds to those an alert for a cache on the system's disk. The default cache path is usually on that disk.
  alertOnRootDisk: false
  # A ConfigMap with files/dashboard.json, labelled for Grafana's sidecar.
  dashboard: false
  # For all three, such as {release: kube-prometheus-stack}.
  labels: {}

# What every group's daemon gets, unless the group says otherwise.
daemon:
  # The image and pull policy above if empty.
  image: ""
  imagePullPolicy: ""
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
    limits:
      # There is no CPU limit, since a download hashes on as many cores as its link can feed. The
      # daemon sizes its connections and its read-ahead from this limit.
      memory: 4Gi
  # Used as written. If null: user and group 65532 and the SELinux level s0, and fsGroup 65532 for a group whose
  # storage.local.prepare is false.
  podSecurityContext: null
  # Both also go on the pods of the group's Jobs.
  podLabels: {}
  podAnnotations: {}
  # The class below if empty.
  priorityClassName: ""

# A daemon must get onto a node that is already full.
priorityClass:
  # If false, the class must exist, or the name be empty.
  create: true
  name: modelcache-daemon
  value: 1000000

controlPlane:
  # One leads, and the others pass calls on to it. With more than one, there is a disruption budget.
  replicas: 2
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
    limits:
      # Enough for 5,000 nodes with 40 models each. docs/install.md has the rule.
      memory: 1Gi
  # Used as written. If null: user and group 65532.
  podSecurityContext: null
  priorityClassName: ""
  # For an API server that cannot reach pods, as on EKS with an overlay network. It takes 7071 and webhook.port, which
  # must not be 10250, on a node for each replica. The namespace must allow it: Pod Security `privileged`.
  hostNetwork: false
  # Both also go on the hooks' pods, and win over the chart's opt-outs from service meshes. A sidecar that never
  # ends keeps a hook from ending.
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # If empty, the replicas prefer different nodes.
  affinity: {}

# The only namespace where Jobs run, and the only one that is exempt from Pod Security `restricted`.
initNamespace:
  name: modelcache-init
  # If false, make it yourself, with the label pod-security.kubernetes.io/enforce=privileged.
  create: true

webhook:
  # Mounts models into pods that have the label modelcache.dev/inject=true, and sets readOnly for pods that mount a
  # model's claim without it. If false, the latter are refused.
  enabled: true
  # The port of the control plane's pods that the API server calls, beside 7071 for everyone else. Private GKE clusters
  # and EKS's usual security groups leave 10250 open. 7071 means one port for all.
  port: 10250
  # The image of the init container that waits for the models. If empty, the one that the group's daemons run.
  # A compile cache takes its program from this image too, or else from the chart's.
  image: ""
  # Added to labelled pods, such as [{name: registry}]. Each Secret must be in those pods' namespaces.
  imagePullSecrets: []
  # The init container's requests and limits. If empty, the CPU and memory of the pod's largest container.
  resources: {}

# For pods that have the annotation modelcache.dev/compile-cache. They need the webhook.
compileCaches:
  # An archive is dropped once no pod has had its key for this long, such as 36h or 14d. The most is 365d.
  keepUnused: 14d
  # Beyond this many, a namespace loses the archives that it has used least recently.
  maxPerNamespace: 32

networkPolicy:
  # Allows our pods the traffic that they need, and no other, in the release's and the init namespace. The four lists
  # of peers are written as in a NetworkPolicy, such as [{ipBlock: {cidr: 10.0.0.0/28}}]. An empty one means any address.
  enabled: false
  # Who may call the control plane, besides our own pods: Prometheus and admins' tools. Unless apiServer covers it, add
  # where the API server's calls come from. On GKE and AKS that can be the konnectivity agents in kube-system.
  controlPlaneCallers: []
  # Who may call the daemons, besides each other: Prometheus, and pods that look models up, have a compile cache or
  # use the Hub endpoint.
  daemonCallers: []
  # The API server's own addresses and ports, not its Service's. See `kubectl get endpointslice kubernetes -n default`.
  apiServer: []
  apiServerPorts: [443, 6443]
  # Where the origins or the proxy are, with the cloud's token and metadata services if models use them.
  origins: []

flowSchema:
  # Gives the control plane's Lease the API server's priority level leader-election. For thousands of nodes.
  enabled: false

crds:
  # Helm never upgrades a chart's definitions, so a hook does. If false, apply crds/ yourself before each upgrade.
  upgrade: true

rbac:
  # Adds our resources to Kubernetes' own view, edit and admin roles.
  aggregate: true
  # An admission policy that keeps the control plane to its own node labels, volumes and claims.
  guard: true

openshift:
  # Creates the SecurityContextConstraints that the daemon and the prepare Job need. See values-openshift.yaml.
  enabled: false
