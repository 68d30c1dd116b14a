{{- with .Values.extraCAs.pem }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: modelcache-extra-cas
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "modelcache.labels" $ | nindent 4 }}
data:
  {{ $.Values.extraCAs.key | quote }}: {{ . | quote }}
{{- end }}
