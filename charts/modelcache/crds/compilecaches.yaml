# Generated from controlplane/src/kubernetes/crds. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: compilecaches.modelcache.dev
spec:
  group: modelcache.dev
  names:
    categories:
    - modelcache
    kind: CompileCache
    plural: compilecaches
    singular: compilecache
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.image
      name: Image
      type: string
    - jsonPath: .spec.key.models
      name: Models
      type: string
    - jsonPath: .status.size
      name: Size
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .metadata.annotations.modelcache\.dev/last-used
      name: Last used
      type: date
    - jsonPath: .spec.key.serviceAccount
      name: Account
      priority: 1
      type: string
    - jsonPath: .spec.key.gpu
      name: GPU
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          The kernels that one pod has compiled, for others like it. Deleting it drops
          them.
        properties:
          spec:
            description: Which pods get the archive. The control plane writes this.
            properties:
              image:
                default: ""
                description: The server's image, as the first pod named it.
                type: string
              key:
                default:
                  arguments: ""
                  command: ""
                  devices: ""
                  driver: ""
                  gpu: ""
                  imageDigest: ""
                  label: ""
                  models: ""
                  processor: ""
                  serviceAccount: ""
                  variables: {}
                description: A pod of this namespace gets the archive if all of this is true of it.
                properties:
                  arguments:
                    default: ""
                    description: A hash of the server's arguments.
                    type: string
                  command:
                    default: ""
                    description: A hash of the server's command and working directory.
                    type: string
                  devices:
                    default: ""
                    description: The server's limits on extended resources, such as its number of GPUs.
                    type: string
                  driver:
                    default: ""
                    description: The node's labels that name its GPU's driver.
                    type: string
                  gpu:
                    default: ""
                    description: The node's labels that name its GPU.
                    type: string
                  imageDigest:
                    default: ""
                    description: The digest of the server's image.
                    type: string
                  label:
                    default: ""
                    description: The value of the pod's annotation modelcache.dev/compile-cache.
                    type: string
                  models:
                    default: ""
                    description: The models that the pod mounts, each with its revision.
                    type: string
                  processor:
                    default: ""
                    description: The node's architecture and processor, and a hash of its instructions.
                    type: string
                  serviceAccount:
                    default: ""
                    description: The name of the pod's ServiceAccount.
                    type: string
                  variables:
                    additionalProperties:
                      type: string
                    default: {}
                    description: A hash of each variable that has a literal value.
                    type: object
                type: object
              nodeGroup:
                default: ""
                description: The CacheNodeGroup that the first pod ran in.
                type: string
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the archive.
            nullable: true
            properties:
              conditions:
                default: []
                description: The condition Ready, as a model has it.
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
              holders:
                default: []
                description: The nodes that keep the archive, whether or not they hold its models.
                items:
                  type: string
                type: array
              nodes:
                description: How many nodes have the archive, out of those that should, such as 2/3.
                nullable: true
                type: string
              observedGeneration:
                description: The metadata.generation that this status describes.
                format: int64
                nullable: true
                type: integer
              rollout:
                description: The control plane's internal record of the archive, as JSON.
                nullable: true
                type: string
              size:
                description: The size, in human-readable form.
                nullable: true
                type: string
              sizeBytes:
                description: The size of the archive. It is absent until a pod has uploaded that.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: CompileCache
        type: object
        x-kubernetes-validations:
        - message: "the name must be a DNS label: at most 63 characters, and no dot"
          rule: self.metadata.name.size() <= 63 && !self.metadata.name.contains('.')
    served: true
    storage: true
    subresources:
      status: {}
