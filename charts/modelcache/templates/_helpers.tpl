{{/* Names are fixed: a cluster has one release, and certificates and docs name its Services. */}}

{{- define "modelcache.labels" -}}
app.kubernetes.io/name: modelcache
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "modelcache.controlPlaneSelector" -}}
app.kubernetes.io/name: modelcache
app.kubernetes.io/component: control-plane
{{- end }}

{{- define "modelcache.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- /* A tag of digits in a values file is a float, which would print with an exponent. */}}
{{- .Values.image.repository }}:{{ kindIs "float64" $tag | ternary (int64 $tag) $tag }}
{{- end }}

{{/* Matches the name of a model's claim, <model>.<group>, and of its substitutes, <model>.alt<1-8>.<group>. */}}
{{- define "modelcache.claimPattern" -}}
'^[^.]*[.](alt[1-8][.])?[^.]*$'
{{- end }}

{{/* The values of an upgrade with --reuse-values may have no port. */}}
{{- define "modelcache.webhookPort" -}}
{{ .Values.webhook.port | default 7071 | int }}
{{- end }}

{{/* Meshes stay out of our pods: the API server has no mesh identity, and a sidecar keeps a Job from ending. */}}
{{- define "modelcache.meshOptOuts" -}}
labels:
  sidecar.istio.io/inject: "false"
  istio.io/dataplane-mode: none
  kuma.io/sidecar-injection: disabled
annotations:
  sidecar.istio.io/inject: "false"
  linkerd.io/inject: disabled
  consul.hashicorp.com/connect-inject: "false"
{{- end }}

{{/* A pod's labels and annotations. The user's win over .defaults, but not over the labels that selectors use. */}}
{{- define "modelcache.podMetadata" -}}
{{- $fixed := dict "app.kubernetes.io/name" "modelcache" "app.kubernetes.io/component" .component -}}
labels: {{- mergeOverwrite .defaults.labels (.values.podLabels | default dict) $fixed | toYaml | nindent 2 }}
annotations: {{- mergeOverwrite .defaults.annotations (.values.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "modelcache.controlPlanePodMetadata" -}}
{{- $defaults := include "modelcache.meshOptOuts" . | fromYaml }}
{{- /* Istio reads the label first, so ours would hide the user's annotation. */}}
{{- if hasKey (.Values.controlPlane.podAnnotations | default dict) "sidecar.istio.io/inject" }}
{{- $_ := unset $defaults.labels "sidecar.istio.io/inject" }}
{{- end }}
{{- include "modelcache.podMetadata" (dict "component" "control-plane" "defaults" $defaults "values" .Values.controlPlane) }}
{{- end }}

{{- define "modelcache.hookPodMetadata" -}}
{{- $defaults := include "modelcache.meshOptOuts" . | fromYaml }}
{{- $_ := set $defaults.annotations "karpenter.sh/do-not-disrupt" "true" }}
{{- $_ = set $defaults.annotations "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" }}
{{- include "modelcache.podMetadata" (dict "component" "hook" "defaults" $defaults "values" .Values.controlPlane) }}
{{- end }}

{{/* What the control plane's pods and the hooks' share. */}}
{{- define "modelcache.pod" -}}
enableServiceLinks: false
{{- if kindIs "map" .Values.controlPlane.podSecurityContext }}
securityContext: {{- toYaml .Values.controlPlane.podSecurityContext | nindent 2 }}
{{- else }}
securityContext:
  runAsUser: 65532
  runAsGroup: 65532
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.controlPlane.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with .Values.controlPlane.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.controlPlane.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "modelcache.container" -}}
image: {{ include "modelcache.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.controlPlane.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  {{- if not (.Values.controlPlane.podSecurityContext).seccompProfile }}
  seccompProfile:
    type: RuntimeDefault
  {{- end }}
{{- end }}

{{/* A source of the projected volume at /var/run/modelcache, or nothing. */}}
{{- define "modelcache.extraCAs" -}}
{{- with .Values.extraCAs }}
{{- if and .pem .configMap }}
{{- fail "extraCAs has both pem and configMap; give one" }}
{{- else if or .pem .configMap }}
configMap:
  name: {{ .configMap | default "modelcache-extra-cas" | quote }}
  items: [{key: {{ .key | quote }}, path: extra-cas.crt}]
{{- end }}
{{- end }}
{{- end }}

{{/* The variables of every container that calls origins. */}}
{{- define "modelcache.originEnv" -}}
- {name: MODELCACHE_LOG, value: {{ .Values.logLevel }}}
- {name: MODELCACHE_LOG_FORMAT, value: {{ .Values.logFormat | default "text" }}}
{{- with .Values.origins.allowed }}
- {name: MODELCACHE_ALLOWED_ORIGINS, value: {{ join "," . | quote }}}
{{- end }}
{{- range $name, $value := dict "HTTPS_PROXY" .Values.proxy.https "HTTP_PROXY" .Values.proxy.http "NO_PROXY" .Values.proxy.noProxy }}
{{- /* Tools differ in which spelling they read. */}}
{{- range $spelling := list $name (lower $name) }}
{{- if $value }}
- {name: {{ $spelling }}, value: {{ replace "$" "$$" $value | quote }}}
{{- else if $.Values.proxy.existingSecret }}
- name: {{ $spelling }}
  valueFrom: {secretKeyRef: {name: {{ $.Values.proxy.existingSecret | quote }}, key: {{ $name }}, optional: {{ ne $name "HTTPS_PROXY" }}}}
{{- end }}
{{- end }}
{{- end }}
{{- if include "modelcache.extraCAs" . }}
- {name: SSL_CERT_FILE, value: /var/run/modelcache/extra-cas.crt}
{{- /* The file is read at the start, so a new one must restart the pods. */}}
- {name: EXTRA_CAS_VERSION, value: {{ .Values.extraCAs.pem | default "" | sha256sum | trunc 12 | quote }}}
{{- end }}
{{- end }}

{{/* An empty variable counts as unset. */}}
{{- define "modelcache.hubEndpointEnv" -}}
- {name: HF_ENDPOINT, value: {{ (.Values.hub).endpoint | default "" | replace "$" "$$" | quote }}}
{{- range $name, $field := dict "LIMIT" "limit" "REFRESH_AFTER" "refreshAfter" "TOKEN_GRACE" "tokenGrace" }}
- {name: MODELCACHE_HUB_{{ $name }}, value: {{ get $.Values.hubEndpoint $field | default "" | quote }}}
{{- end }}
{{- end }}

{{- define "modelcache.daemonDefaults" -}}
{{- $daemon := deepCopy .Values.daemon }}
{{- $_ := set $daemon "image" ($daemon.image | default (include "modelcache.image" .)) }}
{{- $_ = set $daemon "imagePullPolicy" ($daemon.imagePullPolicy | default .Values.image.pullPolicy) }}
{{- $_ = set $daemon "priorityClassName" ($daemon.priorityClassName | default .Values.priorityClass.name) }}
{{- $_ = set $daemon "imagePullSecrets" (.Values.imagePullSecrets | default list) }}
{{- $_ = set $daemon "env" (include "modelcache.originEnv" . | fromYamlArray) }}
{{- with include "modelcache.extraCAs" . }}
{{- $_ = set $daemon "extraCas" (fromYaml .) }}
{{- end }}
{{- if (.Values.hubEndpoint).enabled }}
{{- $_ = set $daemon "hubEndpoint" (dict "env" (include "modelcache.hubEndpointEnv" . | fromYamlArray)) }}
{{- end }}
{{- toJson $daemon }}
{{- end }}

{{- define "modelcache.webhookSettings" -}}
{{- with .Values.webhook }}
{{- dict "image" (.image | default "") "imagePullSecrets" (.imagePullSecrets | default list) "resources" (.resources | default dict) | toJson }}
{{- end }}
{{- end }}

{{/* What the control plane and the hooks that use its account all know. */}}
{{- define "modelcache.clusterEnv" -}}
- {name: MODELCACHE_POD_NAMESPACE, value: {{ .Release.Namespace | quote }}}
- {name: MODELCACHE_INIT_NAMESPACE, value: {{ .Values.initNamespace.name | quote }}}
- {name: MODELCACHE_PURGE_ON_DELETE, value: {{ .Values.purgeOnDelete | default false | quote }}}
- name: MODELCACHE_DAEMON_DEFAULTS
  value: {{ include "modelcache.daemonDefaults" . | replace "$" "$$" | quote }}
{{- end }}
