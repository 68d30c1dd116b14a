# Generated from controlplane/src/kubernetes/crds. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelcatalogs.modelcache.dev
spec:
  group: modelcache.dev
  names:
    kind: ModelCatalog
    plural: modelcatalogs
    singular: modelcatalog
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.display.groups
      name: Groups
      type: string
    - jsonPath: .spec.display.models
      name: Shared models
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The node groups and the shared models that a namespace may use.
        properties:
          spec:
            description: |-
              The groups and the shared models that this namespace may use. It is written
              by modelcache's control plane, and changing it grants nothing.
            properties:
              display:
                default:
                  groups: ""
                  models: ""
                description: The values of the columns of `kubectl get`. Their wording may change.
                properties:
                  groups:
                    default: ""
                    description: The groups' names.
                    type: string
                  models:
                    default: ""
                    description: The shared models' names.
                    type: string
                type: object
              groups:
                default: []
                description: The CacheNodeGroups that this namespace's models may name.
                items:
                  properties:
                    name:
                      default: ""
                      description: The name to write in a model's nodeGroups.
                      type: string
                    nodeAffinity:
                      description: Selects the group's nodes, unless it has a nodeSelector.
                      nullable: true
                      properties:
                        requiredDuringSchedulingIgnoredDuringExecution:
                          description: A node belongs to the group if it matches any of the terms.
                          properties:
                            nodeSelectorTerms:
                              description: Required. A list of node selector terms. The terms are ORed.
                              items:
                                description: >-
                                  A null or empty node selector term matches no objects. The requirements of them
                                  are ANDed. The TopologySelectorTerm type implements a subset of the
                                  NodeSelectorTerm.
                                properties:
                                  matchExpressions:
                                    description: A list of node selector requirements by node's labels.
                                    items:
                                      description: >-
                                        A node selector requirement is a selector that contains values, a key, and an
                                        operator that relates the key and values.
                                      properties:
                                        key:
                                          description: The label key that the selector applies to.
                                          type: string
                                        operator:
                                          description: >-
                                            Represents a key's relationship to a set of values. Valid operators are In,
                                            NotIn, Exists, DoesNotExist. Gt, and Lt.
                                          type: string
                                        values:
                                          description: >-
                                            An array of string values. If the operator is In or NotIn, the values array
                                            must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                            be empty. If the operator is Gt or Lt, the values array must have a single
                                            element, which will be interpreted as an integer. This array is replaced during a
                                            strategic merge patch.
                                          items:
                                            type: string
                                          type: array
                                      required:
                                      - key
                                      - operator
                                      type: object
                                    type: array
                                  matchFields:
                                    description: A list of node selector requirements by node's fields.
                                    items:
                                      description: >-
                                        A node selector requirement is a selector that contains values, a key, and an
                                        operator that relates the key and values.
                                      properties:
                                        key:
                                          description: The label key that the selector applies to.
                                          type: string
                                        operator:
                                          description: >-
                                            Represents a key's relationship to a set of values. Valid operators are In,
                                            NotIn, Exists, DoesNotExist. Gt, and Lt.
                                          type: string
                                        values:
                                          description: >-
                                            An array of string values. If the operator is In or NotIn, the values array
                                            must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                            be empty. If the operator is Gt or Lt, the values array must have a single
                                            element, which will be interpreted as an integer. This array is replaced during a
                                            strategic merge patch.
                                          items:
                                            type: string
                                          type: array
                                      required:
                                      - key
                                      - operator
                                      type: object
                                    type: array
                                type: object
                              type: array
                          required:
                          - nodeSelectorTerms
                          type: object
                      required:
                      - requiredDuringSchedulingIgnoredDuringExecution
                      type: object
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: The labels of the group's nodes, unless it has a nodeAffinity.
                      nullable: true
                      type: object
                    tolerations:
                      default: []
                      description: The tolerations with which the group's daemons run on those nodes.
                      items:
                        description: >-
                          The pod this Toleration is attached to tolerates any taint that matches the
                          triple <key,value,effect> using the matching operator <operator>.
                        properties:
                          effect:
                            description: >-
                              Effect indicates the taint effect to match. Empty means match all taint
                              effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                            type: string
                          key:
                            description: >-
                              Key is the taint key that the toleration applies to. Empty means match all
                              taint keys. If the key is empty, operator must be Exists; this combination means to
                              match all values and all keys.
                            type: string
                          operator:
                            description: >-
                              Operator represents a key's relationship to the value. Valid operators are
                              Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                              that a pod can tolerate all taints of a particular category.
                            type: string
                          tolerationSeconds:
                            description: >-
                              TolerationSeconds represents the period of time the toleration (which must be
                              of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                              default, it is not set, which means tolerate the taint forever (do not evict). Zero
                              and negative values will be treated as 0 (evict immediately) by the system.
                            format: int64
                            type: integer
                          value:
                            description: >-
                              Value is the taint value the toleration matches to. If the operator is Exists,
                              the value should be empty, otherwise just a regular string.
                            type: string
                        type: object
                      type: array
                  type: object
                type: array
              policies:
                additionalProperties:
                  properties:
                    action:
                      default: Enforce
                      description: |-
                        Enforce keeps a revision that breaks a rule from nodes and from new pods.
                        Warn only sets the model's condition PolicyViolated.
                      enum:
                      - Enforce
                      - Warn
                      type: string
                    allowedSources:
                      description: |-
                        Patterns such as hf://Qwen/*, of which a model's source must match one.
                        Without this field, every source is allowed. An empty list allows none.
                      items:
                        type: string
                      maxItems: 1024
                      nullable: true
                      type: array
                    deniedFiles:
                      description: |-
                        Patterns such as *.bin. A model that has such a file is refused, until
                        its own filters exclude that.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                    signers:
                      description: |-
                        One of these must have signed the model. Without this field, no signature
                        is needed. An empty list accepts none.
                      items:
                        properties:
                          identity:
                            description: |-
                              An email address, DNS name or URI that the signer's certificate must have
                              as an alternative name. If it has no such names, its common name counts.
                            nullable: true
                            type: string
                          name:
                            description: The name by which a model's status calls the signer.
                            maxLength: 253
                            minLength: 1
                            type: string
                          publicKey:
                            description: An ECDSA key on P-256, P-384 or P-521, in PEM.
                            nullable: true
                            type: string
                          rootCertificate:
                            description: |-
                              The authority that has issued the signer's certificate, in PEM. It may be
                              several certificates, each of which is trusted.
                            nullable: true
                            type: string
                        required:
                        - name
                        type: object
                        x-kubernetes-validations:
                        - message: give either publicKey, or both rootCertificate and identity
                          rule: >-
                            has(self.publicKey) != has(self.rootCertificate) && has(self.rootCertificate)
                            == has(self.identity)
                      maxItems: 64
                      nullable: true
                      type: array
                  type: object
                description: The ModelPolicies that select this namespace, by their names.
                type: object
              sharedModels:
                default: []
                description: The ClusterCachedModels that this namespace's pods may mount.
                items:
                  properties:
                    isReady:
                      default: false
                      description: Whether the model's condition Ready is true.
                      type: boolean
                    name:
                      default: ""
                      description: The name to write in a pod's annotation.
                      type: string
                    nodeGroups:
                      default: []
                      description: The model's groups that are open to this namespace.
                      items:
                        type: string
                      type: array
                    revision:
                      default: ""
                      description: The revision that new pods get.
                      type: string
                    sizeBytes:
                      default: 0
                      description: The size of the newest revision.
                      format: int64
                      type: integer
                    source:
                      default: ""
                      description: The source, with any secret in it removed.
                      type: string
                    stalledWith:
                      description: The reason of the model's condition Stalled, if that is true.
                      nullable: true
                      type: string
                  type: object
                type: array
            type: object
        required:
        - spec
        title: ModelCatalog
        type: object
    served: true
    storage: true
