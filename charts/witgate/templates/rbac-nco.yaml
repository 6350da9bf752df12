{{- $mode := include "witgate.ncoMode" . }}
{{- if ne $mode "off" }}
{{- $kinds := list "namespaceconfigs" "groupconfigs" "userconfigs" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-nco-controller") | nindent 2 }}
rules:
  # To see whether the operator is installed.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    verbs: [list, watch]
  {{- if ne $mode "observe" }}
  # `patch` removes the operator's finalizers from a deleted config.
  - apiGroups: [redhatcop.redhat.io]
    resources: {{ toJson $kinds }}
    verbs: [get, list, watch, patch]
  - apiGroups: [redhatcop.redhat.io]
    resources:
      {{- range $kinds }}
      - {{ . }}/status
      {{- end }}
    verbs: [patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      {{- range $kinds }}
      - {{ . }}.redhatcop.redhat.io
      {{- end }}
    verbs: [get, create, patch]
  {{- end }}
---
{{ include "witgate.binding" (list . "witgate-nco-controller" "witgate") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "witgate.metadata" (list . "witgate-nco") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-nco") | nindent 2 }}
rules: {{ toJson .Values.nco.rules }}
---
{{ include "witgate.binding" (list . "witgate-nco" "witgate-nco") }}
{{- end }}
