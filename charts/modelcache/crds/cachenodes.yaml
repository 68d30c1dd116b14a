# Generated from controlplane/src/kubernetes/crds. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cachenodes.modelcache.dev
spec:
  group: modelcache.dev
  names:
    categories:
    - modelcache
    kind: CacheNode
    plural: cachenodes
    shortNames:
    - cnode
    singular: cachenode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.group
      name: Group
      type: string
    - jsonPath: .status.display.models
      name: Models
      type: string
    - jsonPath: .status.display.free
      name: Free
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.display.summary
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The cache of one node. The control plane makes and removes it.
        properties:
          spec:
            description: Which machine this is. The control plane writes it.
            properties:
              group:
                description: The CacheNodeGroup whose daemon runs here.
                type: string
              nodeUid:
                description: Tells this machine from an earlier one of the same name.
                type: string
            required:
            - group
            - nodeUid
            type: object
          status:
            default:
              observedGeneration: -1
            description: What the node's daemon last reported.
            nullable: true
            properties:
              cachedBytes:
                description: What the cache holds, evictable files included. It is updated with freeBytes.
                format: int64
                nullable: true
                type: integer
              conditions:
                default: []
                description: >-
                  Ready says whether the daemon is connected, Degraded whether a model has failed
                  here, OriginFallback whether it has lately done without peers, and OnRootDisk
                  whether the cache shares the system's disk.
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
                  free:
                    description: The free space, for people.
                    nullable: true
                    type: string
                  models:
                    description: Ready and assigned revisions.
                    nullable: true
                    type: string
                  summary:
                    description: The reason that matters most now.
                    nullable: true
                    type: string
                type: object
              freeBytes:
                description: >-
                  What the cache may still take. It is updated with a model's state, or when it
                  has moved by 5% of the total.
                format: int64
                nullable: true
                type: integer
              models:
                description: Each revision that the node should hold.
                items:
                  properties:
                    message:
                      description: The cause and the remedy.
                      nullable: true
                      type: string
                    name:
                      description: The CachedModel's name.
                      type: string
                    namespace:
                      description: The CachedModel's namespace.
                      type: string
                    originBytes:
                      description: What came from the origin. It is set once the revision is ready.
                      format: int64
                      nullable: true
                      type: integer
                    peerBytes:
                      description: What came from other nodes. It is set once the revision is ready.
                      format: int64
                      nullable: true
                      type: integer
                    pin:
                      description: The hash that the revision is the start of.
                      type: string
                    readySince:
                      description: When it was published on this node.
                      nullable: true
                      type: string
                    reason:
                      description: Why it failed.
                      nullable: true
                      type: string
                    revision:
                      description: The revision.
                      type: string
                    sizeBytes:
                      description: The size of the revision.
                      format: int64
                      type: integer
                    state:
                      description: Queued, Fetching, Ready or Failed.
                      type: string
                  required:
                  - name
                  - namespace
                  - pin
                  - revision
                  - sizeBytes
                  - state
                  type: object
                type: array
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              totalBytes:
                description: The cache's limit, or the size of its disk.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: CacheNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
