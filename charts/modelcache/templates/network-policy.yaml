{{- /* A rule with no peers allows any address, so each empty value narrows nothing. */}}

{{- define "modelcache.peer" -}}
podSelector:
  matchLabels: {app.kubernetes.io/name: modelcache, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{- /* To any address, since a node's own DNS cache is no pod that a selector could match. */}}
{{- define "modelcache.dnsEgress" -}}
- ports:
    {{- range .Values.openshift.enabled | default false | ternary (list 53 5353) (list 53) }}
    - {port: {{ . }}, protocol: UDP}
    - {port: {{ . }}, protocol: TCP}
    {{- end }}
{{- end }}

{{- define "modelcache.apiServerEgress" -}}
- ports:
    {{- range .Values.networkPolicy.apiServerPorts | default (list 443 6443) }}
    - {port: {{ int . }}}
    {{- end }}
  {{- with .Values.networkPolicy.apiServer }}
  to: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "modelcache.originEgress" -}}
{{- with .Values.networkPolicy.origins -}}
- to: {{- toYaml . | nindent 4 }}
{{- else -}}
- {}
{{- end }}
{{- end }}

{{- define "modelcache.hookPolicy" -}}
{{ include "modelcache.peer" "hook" }}
policyTypes: [Ingress, Egress]
egress:
  {{- include "modelcache.dnsEgress" . | nindent 2 }}
  {{- include "modelcache.apiServerEgress" . | nindent 2 }}
{{- end }}

{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelcache
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  {{- include "modelcache.peer" "control-plane" | nindent 2 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        {{- range list "7071" (include "modelcache.webhookPort" .) | uniq }}
        - {port: {{ . }}}
        {{- end }}
      {{- with .Values.networkPolicy.controlPlaneCallers }}
      {{- if not $.Values.networkPolicy.apiServer }}
      {{- fail "networkPolicy.controlPlaneCallers would lock the API server out of the webhooks; give networkPolicy.apiServer too" }}
      {{- end }}
      from:
        - {{ include "modelcache.peer" "control-plane" | indent 10 | trim }}
        - {{ include "modelcache.peer" "daemon" | indent 10 | trim }}
        {{- concat . ($.Values.networkPolicy.apiServer | default list) | toYaml | nindent 8 }}
      {{- end }}
  egress:
    # A follower passes calls on to the leader.
    - ports: [{port: 7071}]
      to:
        - {{ include "modelcache.peer" "control-plane" | indent 10 | trim }}
    {{- include "modelcache.dnsEgress" . | nindent 4 }}
    {{- include "modelcache.apiServerEgress" . | nindent 4 }}
    {{- include "modelcache.originEgress" . | nindent 4 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelcache-daemon
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  {{- include "modelcache.peer" "daemon" | nindent 2 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7070}{{ if (.Values.hubEndpoint).enabled }}, {port: 7072}{{ end }}]
      {{- with .Values.networkPolicy.daemonCallers }}
      from:
        - {{ include "modelcache.peer" "daemon" | indent 10 | trim }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
  egress:
    - ports: [{port: 7070}]
      to:
        - {{ include "modelcache.peer" "daemon" | indent 10 | trim }}
    - ports: [{port: 7071}]
      {{- /* No selector matches a pod on the host's network. */}}
      {{- if not .Values.controlPlane.hostNetwork }}
      to:
        - {{ include "modelcache.peer" "control-plane" | indent 10 | trim }}
      {{- end }}
    {{- include "modelcache.dnsEgress" . | nindent 4 }}
    {{- include "modelcache.originEgress" . | nindent 4 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelcache-hooks
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec: {{- include "modelcache.hookPolicy" . | nindent 2 }}
---
# The prepare and purge Jobs use no network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelcache-writers
  namespace: {{ .Values.initNamespace.name | quote }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  {{- include "modelcache.peer" "writer" | nindent 2 }}
  policyTypes: [Ingress, Egress]
  egress:
    {{- include "modelcache.dnsEgress" . | nindent 4 }}
    {{- include "modelcache.originEgress" . | nindent 4 }}
{{- end }}
