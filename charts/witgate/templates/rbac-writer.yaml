apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "witgate.metadata" (list . "witgate-writer") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-writer") | nindent 2 }}
  annotations:
    # Were it deleted along with a role that it aggregates, Kubernetes could create it again without Helm's labels, and
    # the next install would fail. Its binding does go.
    helm.sh/resource-policy: keep
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {witgate.dev/aggregate-to-writer: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-writer-default") | nindent 2 }}
    witgate.dev/aggregate-to-writer: "true"
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # For `authorizer` in the CEL of cluster policies.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- if .Values.writer.defaultRules }}
  {{- $verbs := "[get, list, watch, create, update, patch, delete]" }}
  - apiGroups: [""]
    resources: [resourcequotas, limitranges, serviceaccounts, configmaps, secrets]
    verbs: {{ $verbs }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: {{ $verbs }}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: {{ $verbs }}
  {{- end }}
  {{- with .Values.writer.bindableRoles }}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: {{ toJson . }}
    verbs: [bind]
  {{- end }}
  {{- with .Values.writer.extraRules }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-writer") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: witgate-writer}
subjects:
  - {kind: ServiceAccount, name: witgate-writer, namespace: {{ .Release.Namespace | quote }}}
