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
    - jsonPath: .status.conditions[?(@.type=='Ready')].message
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
            description: >-
              The model, and where it should be. A branch or tag is resolved once. It moves
              when the source or the filters change, or when the annotation
              modelcache.dev/refresh gets a new value.
            properties:
              copies:
                description: >-
                  How many nodes of each group fetch the model ahead of need. All, by default.
                  Any other node fetches it when a pod lands there.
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
              include:
                description: Take only files that match one of these globs, as `hf download` reads them.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 256
                type: array
              nodeGroups:
                description: The CacheNodeGroups whose nodes should hold the model.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 64
                minItems: 1
                type: array
              secretRef:
                description: >-
                  A Secret with the keys and the endpoint of the source, under the names of the
                  usual variables. It is in the model's namespace, or for a ClusterCachedModel in
                  modelcache's own.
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
                description: >-
                  A ServiceAccount of the same namespace as the Secret, whose cloud identity
                  reads the source. A Role there must lend it to modelcache.
                maxLength: 253
                pattern: ^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$
                type: string
              sha256:
                description: The digest that the one selected file must have.
                maxLength: 128
                type: string
                x-kubernetes-validations:
                - message: give the 64 hex digits from sha256sum
                  rule: self.trim().matches('^((sha256:)?[0-9a-fA-F]{64})?$')
              source:
                description: >-
                  hf://owner/model, with an optional /path and @revision; an s3://, gs://, az://
                  or oci:// URI; or the http(s) URL of one file.
                maxLength: 8192
                minLength: 1
                type: string
              unpack:
                description: >-
                  The source is one tar or zip, and the model is what it holds. The filters then
                  apply to those files, and sha256 to the archive.
                type: boolean
              writer:
                description: A CacheWriter whose Job fetches the source, which may then have any scheme.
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
            description: What the control plane has decided and seen.
            nullable: true
            properties:
              checksums:
                additionalProperties:
                  format: int64
                  type: integer
                description: >-
                  How many of its files are checked against each kind of checksum, such as
                  SHA-256, CRC32C or none.
                type: object
              claims:
                description: The claims that pods can mount, one for each group.
                items:
                  type: string
                type: array
              commit:
                description: The Hub's commit of the target revision.
                nullable: true
                type: string
              conditions:
                default: []
                description: Ready, Resolved, Reconciling, Stalled, Degraded, OriginFallback and Warning.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                    message:
                      description: The cause and the remedy, for people.
                      type: string
                    observedGeneration:
                      default: 0
                      description: The generation that it describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: The aspect, such as Ready.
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
                description: The columns of `kubectl get`. Their wording may change.
                nullable: true
                properties:
                  nodes:
                    description: Ready and desired nodes.
                    nullable: true
                    type: string
                  size:
                    description: The size, for people.
                    nullable: true
                    type: string
                  source:
                    description: The source, without any secret.
                    nullable: true
                    type: string
                  summary:
                    description: The slowest node's progress, or the reason that matters most now.
                    nullable: true
                    type: string
                type: object
              earlierRevisions:
                description: The replaced revisions that pods can still ask for, the latest first.
                items:
                  type: string
                type: array
              files:
                description: The number of its files.
                format: int64
                nullable: true
                type: integer
              holders:
                description: The nodes that were chosen, if the spec has copies.
                items:
                  type: string
                type: array
              nodes:
                description: The live nodes of the model's groups, and those that have the target revision.
                nullable: true
                properties:
                  desired:
                    description: The live nodes that belong here.
                    format: int64
                    type: integer
                  ready:
                    description: Of the desired nodes, those that are ready.
                    format: int64
                    type: integer
                required:
                - desired
                - ready
                type: object
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              originBytes:
                description: What the nodes have received of the target revision from the origin.
                format: int64
                nullable: true
                type: integer
              peerBytes:
                description: What they have received of it from each other.
                format: int64
                nullable: true
                type: integer
              revision:
                description: What new readers get.
                nullable: true
                type: string
              rollout:
                description: The control plane's own record of the pinned revisions, as JSON.
                nullable: true
                type: string
              sizeBytes:
                description: The size of the target revision.
                format: int64
                nullable: true
                type: integer
              slowestBytesDone:
                description: What the slowest node has of the target revision.
                format: int64
                nullable: true
                type: integer
              targetRevision:
                description: >-
                  What the spec resolved to. It replaces an earlier revision once every node has
                  it.
                nullable: true
                type: string
              verification:
                description: >-
                  Verified if the origin or the spec gave the digests, and Recorded if the first
                  reader did.
                nullable: true
                type: string
              warnings:
                description: >-
                  What the condition Warning tells, in full. Then advice, such as that the
                  weights come in two formats.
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
    served: true
    storage: true
    subresources:
      status: {}
