# Generated from controlplane/src/kubernetes/crds. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cachedmodels.modelcache.dev
spec:
  group: modelcache.dev
  names:
    categories:
    - modelcache
    kind: CachedModel
    plural: cachedmodels
    shortNames:
    - cmodel
    singular: cachedmodel
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.revision
      name: Revision
      type: string
    - jsonPath: .status.display.size
      name: Size
      type: string
    - jsonPath: .status.display.nodes
      name: Nodes
      type: string
    - jsonPath: .status.display.claims
      name: Claims
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.display.summary
      name: Status
      type: string
    - jsonPath: .status.display.source
      name: Source
      priority: 1
      type: string
    - jsonPath: .status.display.message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A model that is kept, verified, on every node of some groups.
        properties:
          spec:
            description: |-
              Which model to cache, and on which nodes. A branch or tag in the source is
              resolved only once. It is resolved again when the source or the filters
              (include and exclude) change, or when the annotation modelcache.dev/refresh
              gets a new value.
            properties:
              collection:
                description: |-
                  A folder that the model shares with others of its namespace and group, in
                  place of a claim of its own. It appears there under its name, and changes
                  while pods run. A ClusterCachedModel cannot have one.
                maxLength: 52
                pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$
                type: string
              copies:
                description: |-
                  How many nodes of each group download the model ahead of time. By default,
                  all of them do. Any other node downloads the model when a pod that uses it
                  is scheduled there.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              exclude:
                description: Leave out files that match one of these globs.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              hubName:
                description: |-
                  The owner/model by which Hugging Face clients in a pod find the model,
                  whatever its source is.
                maxLength: 193
                pattern: ^(([-._a-zA-Z0-9]+/)?[-._a-zA-Z0-9]+)?$
                type: string
              include:
                description: |-
                  Download only the files that match one of these globs. They are interpreted
                  as in `hf download`.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              keepRevisions:
                description: |-
                  How many replaced revisions stay on the nodes that have them. Those are evicted
                  only when the cache is full. The default is 1.
                format: int32
                maximum: 10.0
                minimum: 0.0
                nullable: true
                type: integer
              nodeGroups:
                description: The CacheNodeGroups whose nodes should hold the model.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 64
                minItems: 1
                type: array
              priority:
                description: |-
                  A model with a higher priority is downloaded first, and gets the node's
                  bandwidth. A model that a pod waits for comes before all others. The
                  default is 0, and it may be negative.
                format: int32
                nullable: true
                type: integer
              promotionThreshold:
                description: |-
                  The percentage of a group's nodes that must have a new revision before it
                  serves in that group, rounded down to whole nodes. Only nodes that fail are
                  left behind, and cordoned nodes do not count. The default is 90.
                format: int32
                maximum: 100.0
                minimum: 1.0
                nullable: true
                type: integer
              revision:
                description: |-
                  A revision or commit that the model has had, or at least 7 digits of one. It
                  is served in place of what the source resolves to now. status.earlierRevisions
                  lists the choices.
                maxLength: 128
                type: string
                x-kubernetes-validations:
                - message: >-
                    give 7 or more hex digits of a revision or commit; a branch or tag belongs in
                    the source
                  rule: self.trim().matches('^([0-9a-fA-F]{7,64})?$')
              secretRef:
                description: |-
                  A Secret that holds the credentials and the endpoint for the source. Its
                  keys are named like the usual environment variables, such as HF_TOKEN. It
                  must be in the model's namespace or, for a ClusterCachedModel, in the
                  namespace where modelcache is installed.
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              serviceAccountName:
                description: |-
                  A ServiceAccount whose cloud identity is used to read the source. It must be
                  in the model's namespace or, for a ClusterCachedModel, in the namespace
                  where modelcache is installed. A Role in that namespace must allow
                  modelcache to get the ServiceAccount and to create tokens for it.
                maxLength: 253
                pattern: ^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$
                type: string
              sha256:
                description: |-
                  The SHA-256 that the file must have, for a model of which exactly one file
                  is selected.
                maxLength: 128
                type: string
                x-kubernetes-validations:
                - message: give the 64 hex digits from sha256sum
                  rule: self.trim().matches('^((sha256:)?[0-9a-fA-F]{64})?$')
              source:
                description: |-
                  Where to download the model from. It is one of: hf://owner/model, with an
                  optional /path and @revision; an s3://, gs://, az:// or oci:// URI; the
                  http(s) URL of a single file; pvc://claim/path; or push://name, for what
                  `modelcache push` sends.
                maxLength: 8192
                minLength: 1
                type: string
              unpack:
                description: |-
                  If true, the source is a single tar or zip archive, and the model consists
                  of the files in it. In that case include and exclude apply to those files,
                  and sha256 applies to the archive.
                type: boolean
              writer:
                description: |-
                  The name of a CacheWriter whose Job downloads the source. With a writer, the
                  source may have any URI scheme.
                maxLength: 63
                pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$
                type: string
            required:
            - nodeGroups
            - source
            type: object
          status:
            default:
              observedGeneration: -1
            description: |-
              The state of the model, as decided and observed by modelcache's control
              plane.
            nullable: true
            properties:
              checksums:
                additionalProperties:
                  format: int64
                  type: integer
                description: |-
                  How many files of the target revision are checked against each kind of
                  checksum, such as SHA-256, CRC32C or none.
                type: object
              claims:
                description: |-
                  The PersistentVolumeClaims through which pods can mount the model, one for
                  each group.
                items:
                  type: string
                type: array
              commit:
                description: The Hugging Face Hub commit of the target revision.
                nullable: true
                type: string
              conditions:
                default: []
                description: |-
                  The model's conditions. The types are Ready, Resolved, Reconciling, Stalled,
                  Degraded, ClaimFailed, OriginFallback, SlowNode and Warning. A model that
                  has a ModelPolicy also has PolicyViolated.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                    message:
                      description: A human-readable description of the cause, and of how to fix it.
                      type: string
                    observedGeneration:
                      default: 0
                      description: The metadata.generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause of the status, as one word that programs can match.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: The type of the condition, such as Ready.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              display:
                description: The values of the columns of `kubectl get`. Their wording may change.
                nullable: true
                properties:
                  claims:
                    description: The number of groups whose claims pods can mount, out of all, such as 1/2.
                    nullable: true
                    type: string
                  message:
                    description: The message of that condition.
                    nullable: true
                    type: string
                  nodes:
                    description: The numbers of ready and of desired nodes, such as 2/3.
                    nullable: true
                    type: string
                  size:
                    description: The size, in human-readable form.
                    nullable: true
                    type: string
                  source:
                    description: The source, with any secret in it removed.
                    nullable: true
                    type: string
                  summary:
                    description: |-
                      The slowest node's progress, or the reason of the condition that currently
                      matters most.
                    nullable: true
                    type: string
                type: object
              earlierRevisions:
                description: The replaced revisions that pods can still ask for, newest first.
                items:
                  type: string
                type: array
              files:
                description: The number of files in the target revision.
                format: int64
                nullable: true
                type: integer
              groups:
                description: How far each group is that has nodes which should hold the model.
                items:
                  properties:
                    behind:
                      description: Up to ten of those that lack it.
                      items:
                        type: string
                      type: array
                    name:
                      default: ""
                      description: The CacheNodeGroup's name.
                      type: string
                    nodes:
                      default:
                        desired: 0
                        ready: 0
                      description: How many of the group's nodes have the target revision.
                      properties:
                        desired:
                          description: |-
                            How many nodes should be ready. Only Nodes that are Ready in Kubernetes and
                            are not being deleted count.
                          format: int64
                          type: integer
                        ready:
                          description: How many of the desired nodes are ready.
                          format: int64
                          type: integer
                      required:
                      - desired
                      - ready
                      type: object
                    revision:
                      default: ""
                      description: The revision that new pods in this group get.
                      type: string
                  type: object
                type: array
              holders:
                description: The nodes that were chosen to hold the model, if spec.copies is set.
                items:
                  type: string
                type: array
              nodes:
                description: |-
                  How many nodes of the model's groups should have the target revision
                  (desired), and how many have it (ready). Only Nodes that are Ready in
                  Kubernetes and are not being deleted count.
                nullable: true
                properties:
                  desired:
                    description: |-
                      How many nodes should be ready. Only Nodes that are Ready in Kubernetes and
                      are not being deleted count.
                    format: int64
                    type: integer
                  ready:
                    description: How many of the desired nodes are ready.
                    format: int64
                    type: integer
                required:
                - desired
                - ready
                type: object
              observedGeneration:
                description: The metadata.generation that this status describes.
                format: int64
                nullable: true
                type: integer
              originBytes:
                description: |-
                  How many bytes of the target revision the nodes have downloaded from the
                  model's origin.
                format: int64
                nullable: true
                type: integer
              peerBytes:
                description: |-
                  How many bytes of the target revision the nodes have downloaded from each
                  other.
                format: int64
                nullable: true
                type: integer
              revision:
                description: |-
                  The revision that new pods and other new readers get. A revision is one
                  exact version of the model's files. During a rollout, some groups may have
                  moved on to another.
                nullable: true
                type: string
              rollout:
                description: |-
                  The control plane's internal record of the revisions that the source was
                  resolved to, as JSON.
                nullable: true
                type: string
              signers:
                description: Who has signed the target revision, as the enforced ModelPolicies name them.
                items:
                  type: string
                type: array
              sizeBytes:
                description: The size of the target revision.
                format: int64
                nullable: true
                type: integer
              slowest:
                description: The node that has the least of the target revision, while any lacks it.
                nullable: true
                properties:
                  bytesPerSecond:
                    default: 0
                    description: How fast the node has received the revision in the last few seconds.
                    format: int64
                    type: integer
                  node:
                    default: ""
                    description: The node's name.
                    type: string
                  secondsLeft:
                    description: How long the rest takes at that rate. It is absent while the rate is zero.
                    format: int64
                    nullable: true
                    type: integer
                type: object
              slowestBytesDone:
                description: How many bytes of the target revision the slowest node has.
                format: int64
                nullable: true
                type: integer
              targetRevision:
                description: |-
                  The revision that the spec resolved to. It replaces an earlier revision once
                  it serves in every group.
                nullable: true
                type: string
              verification:
                description: |-
                  Where the files' digests come from. Verified: the model's origin, the spec or
                  a signature gave them. Recorded: they were recorded from the first download.
                nullable: true
                type: string
              warnings:
                description: |-
                  The full text of what the condition Warning reports. It is followed by
                  advice, for example that the weights come in two formats.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: CachedModel
        type: object
        x-kubernetes-validations:
        - message: "the name must be a DNS label: at most 63 characters, and no dot"
          rule: self.metadata.name.size() <= 63 && !self.metadata.name.contains('.')
        - message: a collection's members are on every node of their groups; drop copies
          rule: "!has(self.spec.collection) || !has(self.spec.copies)"
    served: true
    storage: true
    subresources:
      status: {}
