{{- $mode := include "witgate.gatekeeperMode" . }}
{{- if ne $mode "off" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-gatekeeper") | nindent 2 }}
rules:
  - apiGroups:
      {{- include "witgate.gatekeeperGroups" . | trim | nindent 6 }}
      - status.gatekeeper.sh
    resources: ["*"]
    verbs: [get, list, watch]
  {{- if has $mode (list "auto" "own") }}
  - apiGroups: {{- include "witgate.gatekeeperGroups" . | trim | nindent 6 }}
    resources: ["*/status"]
    verbs: [patch]
  # Each ConstraintTemplate names a CRD of its own. The controller cannot delete one.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create, patch]
  {{- end }}
---
{{ include "witgate.binding" (list . "witgate-gatekeeper" "witgate") }}
{{- end }}
