apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "witgate.metadata" (list . "witgate-reader") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-reader") | nindent 2 }}
rules:
  {{- range .Values.readRules }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson .resources }}, verbs: [get, list, watch]}
  {{- end }}
---
{{ include "witgate.binding" (list . "witgate-reader" "witgate-reader") }}
