{{- define "modelcache.webhookAnnotations" -}}
# AKS would rewrite namespaceSelector, and the next upgrade would conflict with that.
admissions.enforcer/disabled: "true"
{{- end }}
{{- if .Values.webhook.enabled }}
# Each webhook has a configuration of its own. A rollback cannot remove one entry from a configuration, since
# the control plane owns that entry's caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: modelcache
  labels: {{- include "modelcache.labels" . | nindent 4 }}
  annotations: {{- include "modelcache.webhookAnnotations" . | nindent 4 }}
webhooks:
  - name: pods.modelcache.dev
    # The control plane adds caBundle and path. They survive an upgrade only because the chart omits them.
    clientConfig:
      service: {name: modelcache, namespace: {{ .Release.Namespace | quote }}, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchLabels:
        modelcache.dev/inject: "true"
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Values.initNamespace.name | quote }}]}
    # A pod that asked for weights must not start without them.
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
    admissionReviewVersions: [v1]
---
# It builds on the container that waits for the models. The API server calls configurations in the order of
# their names, so it comes second.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: modelcache-compile-cache
  labels: {{- include "modelcache.labels" . | nindent 4 }}
  annotations: {{- include "modelcache.webhookAnnotations" . | nindent 4 }}
webhooks:
  - name: compile-cache.modelcache.dev
    # The control plane adds caBundle.
    clientConfig:
      service: {name: modelcache, namespace: {{ .Release.Namespace | quote }}, port: 443, path: /compile-cache}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    matchConditions:
      - name: outside-the-init-namespace
        expression: request.namespace != {{ .Values.initNamespace.name | toJson }}
      - name: asks-for-a-compile-cache
        expression: "'modelcache.dev/compile-cache' in object.metadata.?annotations.orValue({})"
    # Without it, a pod only starts more slowly.
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
    admissionReviewVersions: [v1]
---
# It is installed even while the Hub endpoint is off, to say so to a pod that asks for it.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: modelcache-hub
  labels: {{- include "modelcache.labels" . | nindent 4 }}
  annotations: {{- include "modelcache.webhookAnnotations" . | nindent 4 }}
webhooks:
  - name: hub.modelcache.dev
    # The control plane adds caBundle.
    clientConfig:
      service: {name: modelcache, namespace: {{ .Release.Namespace | quote }}, port: 443, path: /hub}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    matchConditions:
      - name: outside-the-init-namespace
        expression: request.namespace != {{ .Values.initNamespace.name | toJson }}
      - name: asks-for-the-hub-endpoint
        expression: "'modelcache.dev/hub' in object.metadata.?annotations.orValue({})"
    # Without it, a pod downloads from the Hub itself.
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 3
    admissionReviewVersions: [v1]
---
# Sets readOnly for a pod that omits it, so that the policy in read-only.yaml admits the pod. It also sends a
# new pod from a claim that is being deleted to its substitute, so it sees read-only volumes too.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: modelcache-read-only
  labels: {{- include "modelcache.labels" . | nindent 4 }}
  annotations: {{- include "modelcache.webhookAnnotations" . | nindent 4 }}
webhooks:
  - name: read-only.modelcache.dev
    # The control plane adds caBundle.
    clientConfig:
      service: {name: modelcache, namespace: {{ .Release.Namespace | quote }}, port: 443, path: /read-only}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      - name: outside-the-init-namespace
        expression: request.namespace != {{ .Values.initNamespace.name | toJson }}
      - name: may-name-a-models-claim
        expression: >-
          object.spec.?volumes.orValue([]).exists(it, has(it.persistentVolumeClaim)
            && it.persistentVolumeClaim.claimName.matches({{ include "modelcache.claimPattern" . }}))
    # It also sees other people's claims that have a dot in their name, and those must not need the control plane.
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 3
    admissionReviewVersions: [v1]
{{- end }}
