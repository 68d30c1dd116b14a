# Generated from controlplane/src/kubernetes/crds. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelpolicies.modelcache.dev
spec:
  group: modelcache.dev
  names:
    categories:
    - modelcache
    kind: ModelPolicy
    plural: modelpolicies
    singular: modelpolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].message
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Which sources, files and signers the models of some namespaces may have.
        properties:
          spec:
            description: |-
              The rules, and the namespaces whose models must meet them. Every policy
              that selects a namespace must hold.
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
              namespaceSelector:
                description: Selects the namespaces. Without it, the policy is for all of them.
                nullable: true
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
                x-kubernetes-validations:
                - message: an operator is In or NotIn with values, or Exists or DoesNotExist without
                  rule: "!has(self.matchExpressions) || self.matchExpressions.all(it, has(it.values) && it.values.size() > 0 ? it.operator == 'In' || it.operator == 'NotIn' : it.operator == 'Exists' || it.operator == 'DoesNotExist')"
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
          status:
            default:
              observedGeneration: -1
            description: Whether the rules are well formed. Violations are in the models' conditions.
            nullable: true
            properties:
              conditions:
                default: []
                description: The types are Ready and Stalled.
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
              observedGeneration:
                default: 0
                description: The metadata.generation that this status describes.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: ModelPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
