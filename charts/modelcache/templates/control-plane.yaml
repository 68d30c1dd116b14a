{{- $webhookPort := include "modelcache.webhookPort" . }}
{{- if and .Values.controlPlane.hostNetwork (eq $webhookPort "10250") }}
{{- fail "with controlPlane.hostNetwork, webhook.port cannot be 10250, which is the kubelet's; set it to a port that is free on the nodes and open to the API server, such as 9443" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelcache
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.controlPlane.replicas }}
  {{- if .Values.controlPlane.hostNetwork }}
  # An old pod goes first, since a new one may need its node's ports.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "modelcache.controlPlaneSelector" . | nindent 6 }}
  template:
    metadata: {{- include "modelcache.controlPlanePodMetadata" . | nindent 6 }}
    spec:
      serviceAccountName: modelcache
      {{- if .Values.controlPlane.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "modelcache.pod" . | nindent 6 }}
      {{- with .Values.controlPlane.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "modelcache.controlPlaneSelector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: control-plane
          {{- include "modelcache.container" . | nindent 10 }}
          args:
            - controlplane
            - --listen=:7071
            {{- with .Values.origins.instanceIdentity }}
            {{- range concat (.namespaces | default list) (ternary (list "_cluster") list (default false .clusterModels)) }}
            - --instance-identity-for={{ . }}
            {{- end }}
            {{- end }}
          env:
            {{- include "modelcache.originEnv" . | nindent 12 }}
            {{- include "modelcache.clusterEnv" . | nindent 12 }}
            - name: MODELCACHE_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: MODELCACHE_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: MODELCACHE_CLUSTER_DOMAIN, value: {{ .Values.clusterDomain | default "cluster.local" | quote }}}
            - name: MODELCACHE_WEBHOOK_SETTINGS
              value: {{ include "modelcache.webhookSettings" . | replace "$" "$$" | quote }}
            - name: MODELCACHE_COMPILE_CACHE_IMAGE
              value: {{ .Values.webhook.image | default (include "modelcache.image" .) | quote }}
            {{- with (.Values.compileCaches).keepUnused }}
            - {name: MODELCACHE_KEEP_UNUSED_COMPILE_CACHES, value: {{ . | quote }}}
            {{- end }}
            {{- with (.Values.compileCaches).maxPerNamespace }}
            - {name: MODELCACHE_MAX_COMPILE_CACHES, value: {{ int . | quote }}}
            {{- end }}
            {{- if ne $webhookPort "7071" }}
            - {name: MODELCACHE_WEBHOOK_LISTEN, value: ":{{ $webhookPort }}"}
            {{- end }}
            {{- $defaults := .Values.origins.identityDefaults | default dict }}
            {{- range $name, $field := dict "AWS_REGION" "awsRegion" "AZURE_TENANT_ID" "azureTenantId" "AZURE_AUTHORITY_HOST" "azureAuthorityHost" }}
            {{- with get $defaults $field }}
            - name: {{ $name }}
              value: {{ . | quote }}
            {{- end }}
            {{- end }}
            {{- with (.Values.hub).endpoint }}
            - name: HF_ENDPOINT
              value: {{ . | quote }}
            {{- end }}
          # Both ports serve the same. Webhook calls go to the name, so they reach old and new pods while the number changes.
          ports:
            - {name: grpc, containerPort: {{ $webhookPort }}}
            {{- if ne $webhookPort "7071" }}
            - {name: api, containerPort: 7071}
            {{- end }}
          # A pod that is ending still answers until the Service has dropped it.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: 7071, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
          # Not over TLS: a replica has no certificate until it reaches the API server.
          livenessProbe:
            tcpSocket: {port: 7071}
            periodSeconds: 20
      {{- with include "modelcache.extraCAs" . }}
          volumeMounts:
            - {name: trust, mountPath: /var/run/modelcache, readOnly: true}
      volumes:
        - name: trust
          projected:
            sources: [{{ fromYaml . | toJson }}]
      {{- end }}
{{- if gt (int .Values.controlPlane.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: modelcache
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "modelcache.controlPlaneSelector" . | nindent 6 }}
{{- end }}
