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
            description: What runs, and for whom.
            properties:
              activeDeadlineSeconds:
                description: How long a Job may take in all. Six hours by default.
                format: int32
                minimum: 1.0
                nullable: true
                type: integer
              allowedNamespaces:
                description: >-
                  The namespaces whose models may use it. Empty means all. A ClusterCachedModel
                  always may.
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
                description: How many runs may fail before a model is Stalled. 3 by default.
                format: int32
                maximum: 100.0
                minimum: 1.0
                nullable: true
                type: integer
              container:
                default:
                  resources: {}
                description: >-
                  It is called with the model's source and /mnt/models. It runs restricted, as
                  the daemon's user.
                properties:
                  args:
                    description: They come before the source and the folder.
                    items:
                      type: string
                    type: array
                  command:
                    description: Replaces the image's entry point.
                    items:
                      type: string
                    type: array
                  env:
                    description: A key that the model's Secret gives replaces a variable of the same name.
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
                    description: Secrets and ConfigMaps of the init namespace.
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
                    description: Without one, modelcache's own image downloads the source.
                    nullable: true
                    type: string
                  imagePullPolicy:
                    description: Always, IfNotPresent or Never.
                    nullable: true
                    type: string
                  name:
                    description: Accepted and ignored, so that a container can be pasted.
                    nullable: true
                    type: string
                  resources:
                    default: {}
                    description: Requests and limits, of any resource.
                    properties:
                      limits:
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                        description: The most that it may use.
                        type: object
                      requests:
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                        description: What it is sure to get.
                        type: object
                    type: object
                  workingDir:
                    description: Where it starts.
                    nullable: true
                    type: string
                type: object
              maxSize:
                description: >-
                  The most that one run may write, such as 200Gi. By default, what the node's
                  cache has room for.
                x-kubernetes-preserve-unknown-fields: true
              secretKeys:
                description: "The keys of a model's Secret that the Job gets: as variables, and as files in /var/run/secrets/modelcache."
                items:
                  type: string
                maxItems: 256
                type: array
              serviceAccountName:
                description: An account of the init namespace. Without one, the Job has no token.
                type: string
              startDeadlineSeconds:
                description: How long a Job may take until its container runs. 600 by default.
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
