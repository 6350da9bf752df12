{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "witgate.selector" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      # Without a token, the series that name tenants are left out. Some Prometheuses refuse one from a file.
      authorization:
        credentials: {name: witgate-metrics, key: token}
      tlsConfig:
        serverName: {{ printf "witgate.%s.svc" .Release.Namespace | quote }}
        ca:
          secret: {name: witgate-tls, key: ca.crt}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "witgate.metadata" (list . "witgate-metrics") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "witgate.metadata" (list . "witgate-metrics") | nindent 2 }}
  annotations:
    kubernetes.io/service-account.name: witgate-metrics
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-metrics") | nindent 2 }}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
{{ include "witgate.binding" (list . "witgate-metrics" "witgate-metrics") }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "witgate.metadata" (list . "witgate-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  witgate.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
