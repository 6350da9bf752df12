apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if .Values.hostNetwork }}
    # An extra replica might find no node with the port free.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "witgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "witgate.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: witgate
      # A Service named witgate would otherwise set WITGATE_PORT and the like.
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds .Values.webhook.timeoutSeconds 15 }}
      {{- include "witgate.pod" . | nindent 6 }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "witgate.selector" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - name: witgate
          {{- include "witgate.container" . | nindent 10 }}
          args:
            - controller
            - --namespace=$(POD_NAMESPACE)
            - --pod-name=$(POD_NAME)
            - --address=$(POD_IP)
            - --port={{ .Values.port }}
            - --cache-dir=/var/cache/witgate
            - --log-format={{ .Values.log.format }}
            {{- if eq (toString .Values.log.decisions) "false" }}
            - --no-decision-log
            {{- end }}
            {{- with .Values.log.otlpEndpoint }}
            - {{ print "--otlp-endpoint=" . | quote }}
            {{- with $.Values.log.otlpCA }}
            - {{ print "--otlp-ca=" . | quote }}
            {{- end }}
            {{- end }}
            - --shutdown-delay={{ .Values.shutdownDelaySeconds }}s
            {{- if .Values.certificates.certManager.enabled }}
            - --external-certificate
            {{- else }}
            - --certificate-lifetime={{ .Values.certificates.lifetime }}
            {{- end }}
            {{- range include "witgate.exemptNamespaces" . | fromJsonArray }}
            - {{ print "--exempt-namespace=" . | quote }}
            {{- end }}
            {{- range .Values.tenants.kinds }}
            - {{ print "--tenant-kind=" . | quote }}
            {{- end }}
            {{- range .Values.registries }}
            - {{ print "--registry=" (toJson .) | quote }}
            {{- end }}
            {{- range .Values.imageRegistries }}
            - {{ print "--image-registry=" (toJson .) | quote }}
            {{- end }}
            {{- range .Values.trustedRoots }}
            - {{ print "--trusted-root=" (regexReplaceAll "\\s*\\n\\s*" (trim .) "") | quote }}
            {{- end }}
            - --audit-interval={{ .Values.audit.interval }}
            - --constraint-violations-limit={{ .Values.audit.constraintViolationsLimit }}
            {{- if not .Values.audit.reports }}
            - --no-reports
            {{- end }}
            {{- with .Values.gatekeeper }}
            {{- if ne (include "witgate.gatekeeperMode" $) "auto" }}
            - --gatekeeper-mode={{ include "witgate.gatekeeperMode" $ }}
            {{- end }}
            - --gatekeeper-namespace={{ .namespace }}
            {{- range .ignorableNamespaces }}
            - {{ print "--gatekeeper-ignorable-namespace=" . | quote }}
            {{- end }}
            {{- range $flag, $on := dict "delete" .enableDeleteOperations "connect" .enableConnectOperations "no-cel" (not .cel) }}
            {{- if $on }}
            - --gatekeeper-{{ $flag }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- if ne (include "witgate.ncoMode" .) "auto" }}
            - --nco-mode={{ include "witgate.ncoMode" . }}
            {{- end }}
            {{- if .Values.nco.allowSystemNamespaces }}
            - --nco-allow-system-namespaces
            {{- end }}
            {{- range .Values.nco.allowDeletionOf }}
            - --nco-allow-deletion-of={{ . }}
            {{- end }}
            {{- range $name, $value := .Values.limits }}
            - {{ print "--limit=" $name "=" (kindIs "string" $value | ternary $value (int64 $value)) | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}
            {{- $defaults := dict "TMPDIR" "/var/cache/witgate" "WITGATE_LOG" .Values.log.level }}
            {{- range $name, $value := merge (dict) (.Values.env | default dict) $defaults }}
            {{- if kindIs "map" $value }}
            - {name: {{ quote $name }}, valueFrom: {{ toJson $value.valueFrom }}}
            {{- else }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - name: https
              protocol: TCP
              containerPort: {{ .Values.port }}
              {{- if .Values.hostNetwork }}
              # This keeps replicas on different nodes. A required anti-affinity would also block the way back.
              hostPort: {{ .Values.port }}
              {{- end }}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/witgate}
      volumes:
        - name: cache
          emptyDir: {sizeLimit: {{ .Values.cacheSize | quote }}}
