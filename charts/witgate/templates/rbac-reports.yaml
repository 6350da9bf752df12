{{- if .Values.audit.reports }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-report-writer") | nindent 2 }}
rules:
  - apiGroups: [openreports.io]
    resources: [reports, clusterreports]
    verbs: [list, watch, create, patch, delete]
  # They are installed by a server-side apply, which lets names confine `create` too.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [reports.openreports.io, clusterreports.openreports.io]
    verbs: [create, patch]
---
{{ include "witgate.binding" (list . "witgate-report-writer" "witgate") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-report-reader") | nindent 2 }}
    {{- range .Values.audit.reportReaders }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: "true"
    {{- end }}
rules:
  - apiGroups: [openreports.io]
    resources: [reports]
    verbs: [get, list, watch]
{{- end }}
