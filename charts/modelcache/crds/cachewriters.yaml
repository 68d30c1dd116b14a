# Generated from controlplane/src/kubernetes/crds. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cachewriters.modelcache.dev
spec:
  group: modelcache.dev
  names:
    categories:
    - modelcache
    kind: CacheWriter
    plural: cachewriters
    shortNames:
    - cwriter
    singular: cachewriter
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.container.image
      name: Image
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A container that fetches what the daemon cannot, as a Job in the init namespace.
        properties:
          spec:
            description: The container that the writer's Jobs run, and which models may use it.
            properties:
              activeDeadlineSeconds:
                description: How many seconds a Job may take in total. The default is 21600 (six hours).
                format: int32
                minimum: 1.0
                nullable: true
                type: integer
              allowedNamespaces:
                description: |-
                  Selects the namespaces whose models may use this writer. An empty selector
                  matches all namespaces. A ClusterCachedModel may always use it.
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              attempts:
                description: |-
                  How many runs may fail before the model gets the condition Stalled. The
                  default is 3.
                format: int32
                maximum: 100.0
                minimum: 1.0
                nullable: true
                type: integer
              container:
                default:
                  resources: {}
                description: |-
                  The container that writes the model's files. It gets two arguments: the
                  model's source, and /mnt/models, the folder to write to. It runs as the
                  daemon's user, and meets the restricted Pod Security Standard.
                properties:
                  args:
                    description: Arguments to pass before the model's source and the folder to write to.
                    items:
                      type: string
                    type: array
                  command:
                    description: Replaces the image's entry point.
                    items:
                      type: string
                    type: array
                  env:
                    description: |-
                      Environment variables. A key that is passed from the model's Secret replaces
                      a variable of the same name.
                    items:
                      description: EnvVar represents an environment variable present in a Container.
                      properties:
                        name:
                          description: Name of the environment variable. Must be a C_IDENTIFIER.
                          type: string
                        value:
                          description: "Variable references $(VAR_NAME) are expanded using the previously defined environment variables in the container and any service environment variables. If a variable cannot be resolved, the reference in the input string will be unchanged. Double $$ are reduced to a single $, which allows for escaping the $(VAR_NAME) syntax: i.e. \"$$(VAR_NAME)\" will produce the string literal \"$(VAR_NAME)\". Escaped references will never be expanded, regardless of whether the variable exists or not. Defaults to \"\"."
                          type: string
                        valueFrom:
                          description: >-
                            Source for the environment variable's value. Cannot be used if value is not
                            empty.
                          properties:
                            configMapKeyRef:
                              description: Selects a key of a ConfigMap.
                              properties:
                                key:
                                  description: The key to select.
                                  type: string
                                name:
                                  description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                                  type: string
                                optional:
                                  description: Specify whether the ConfigMap or its key must be defined
                                  type: boolean
                              required:
                              - key
                              - name
                              type: object
                            fieldRef:
                              description: "Selects a field of the pod: supports metadata.name, metadata.namespace, `metadata.labels['<KEY>']`, `metadata.annotations['<KEY>']`, spec.nodeName, spec.serviceAccountName, status.hostIP, status.podIP, status.podIPs."
                              properties:
                                apiVersion:
                                  description: Version of the schema the FieldPath is written in terms of, defaults to "v1".
                                  type: string
                                fieldPath:
                                  description: Path of the field to select in the specified API version.
                                  type: string
                              required:
                              - fieldPath
                              type: object
                            resourceFieldRef:
                              description: "Selects a resource of the container: only resources limits and requests (limits.cpu, limits.memory, limits.ephemeral-storage, requests.cpu, requests.memory and requests.ephemeral-storage) are currently supported."
                              properties:
                                containerName:
                                  description: "Container name: required for volumes, optional for env vars"
                                  type: string
                                divisor:
                                  description: Specifies the output format of the exposed resources, defaults to "1"
                                  nullable: true
                                  x-kubernetes-int-or-string: true
                                resource:
                                  description: "Required: resource to select"
                                  type: string
                              required:
                              - resource
                              type: object
                            secretKeyRef:
                              description: Selects a key of a secret in the pod's namespace
                              properties:
                                key:
                                  description: The key of the secret to select from.  Must be a valid secret key.
                                  type: string
                                name:
                                  description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                                  type: string
                                optional:
                                  description: Specify whether the Secret or its key must be defined
                                  type: boolean
                              required:
                              - key
                              - name
                              type: object
                          type: object
                      required:
                      - name
                      type: object
                    type: array
                  envFrom:
                    description: |-
                      Secrets and ConfigMaps to take environment variables from. They must be in
                      the init namespace, where the Job runs.
                    items:
                      description: EnvFromSource represents the source of a set of ConfigMaps or Secrets
                      properties:
                        configMapRef:
                          description: The ConfigMap to select from
                          properties:
                            name:
                              description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                              type: string
                            optional:
                              description: Specify whether the ConfigMap must be defined
                              type: boolean
                          required:
                          - name
                          type: object
                        prefix:
                          description: >-
                            Optional text to prepend to the name of each environment variable. Must be a
                            C_IDENTIFIER.
                          type: string
                        secretRef:
                          description: The Secret to select from
                          properties:
                            name:
                              description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                              type: string
                            optional:
                              description: Specify whether the Secret must be defined
                              type: boolean
                          required:
                          - name
                          type: object
                      type: object
                    type: array
                  image:
                    description: |-
                      The container image. If it is omitted, modelcache's own image downloads the
                      source.
                    nullable: true
                    type: string
                  imagePullPolicy:
                    description: "The image pull policy: Always, IfNotPresent or Never."
                    nullable: true
                    type: string
                  name:
                    description: Ignored. It is accepted so that you can paste a container from a pod spec.
                    nullable: true
                    type: string
                  resources:
                    default: {}
                    description: The container's requests and limits. Any kind of resource is allowed.
                    properties:
                      limits:
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                        description: The maximum resources that the container may use.
                        type: object
                      requests:
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                        description: The resources that are reserved for the container.
                        type: object
                    type: object
                  workingDir:
                    description: The container's working directory.
                    nullable: true
                    type: string
                type: object
              maxSize:
                description: |-
                  The maximum size that one run may write, such as 200Gi. By default, a run
                  may write as much as the node's cache has room for.
                x-kubernetes-preserve-unknown-fields: true
              secretKeys:
                description: |-
                  Which keys of a model's Secret are passed to the Job. Each becomes an
                  environment variable, and a file in /var/run/secrets/modelcache.
                items:
                  type: string
                maxItems: 256
                type: array
              serviceAccountName:
                description: |-
                  The ServiceAccount of the Job. It must be in the init namespace
                  (modelcache-init by default), where the Job runs. Without one, the Job gets
                  no token.
                type: string
              startDeadlineSeconds:
                description: How many seconds a Job may take to start its container. The default is 600.
                format: int32
                minimum: 1.0
                nullable: true
                type: integer
            required:
            - allowedNamespaces
            type: object
        required:
        - spec
        title: CacheWriter
        type: object
        x-kubernetes-validations:
        - message: "the name must be a DNS label: at most 63 characters, and no dot"
          rule: self.metadata.name.size() <= 63 && !self.metadata.name.contains('.')
    served: true
    storage: true
