{{- if eq .Values.initNamespace.name .Release.Namespace }}
{{- fail "initNamespace.name is the release's own namespace, which would lose its Pod Security; name another" }}
{{- end }}
{{- if .Values.initNamespace.create }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.initNamespace.name | quote }}
  labels:
    {{- include "modelcache.labels" . | nindent 4 }}
    modelcache.dev/init-namespace: "true"
    # The prepare Job needs a hostPath and root.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
    pod-security.kubernetes.io/audit: privileged
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelcache-prepare
  namespace: {{ .Values.initNamespace.name | quote }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
automountServiceAccountToken: false
