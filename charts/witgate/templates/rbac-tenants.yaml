apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-tenant") | nindent 2 }}
    {{- if .Values.tenants.aggregateToAdmin }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- end }}
rules:
  - apiGroups: [witgate.dev]
    resources: [wasmpolicies, wasmtemplates, wasmmodules, wasmmodulechunks, decisionqueries]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
