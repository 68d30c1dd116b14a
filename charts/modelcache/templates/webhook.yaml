{{- if .Values.webhook.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: modelcache
  labels: {{- include "modelcache.labels" . | nindent 4 }}
webhooks:
  - name: pods.modelcache.dev
    # The control plane adds caBundle and path. They survive an upgrade only because the chart omits them.
    clientConfig:
      service: {name: modelcache, namespace: {{ .Release.Namespace | quote }}, port: 7071}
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
{{- end }}
