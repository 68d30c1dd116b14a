# The control plane makes a DaemonSet for each group. A daemon has no rights in Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelcache-daemon
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
automountServiceAccountToken: false
{{- if .Values.priorityClass.create }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ .Values.priorityClass.name | quote }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
value: {{ int .Values.priorityClass.value }}
preemptionPolicy: PreemptLowerPriority
description: Lets the model cache's daemon onto a node that is full.
{{- end }}
