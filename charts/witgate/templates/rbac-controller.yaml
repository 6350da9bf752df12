apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate") | nindent 2 }}
rules:
  - apiGroups: [witgate.dev]
    resources: ["*"]
    verbs: [get, list, watch]
  - apiGroups: [witgate.dev]
    resources: ["*/status"]
    verbs: [patch, update]
  - apiGroups: [witgate.dev]
    resources: [wasmmodulechunks, clusterwasmmodulechunks, decisionqueries]
    verbs: [delete]
  - apiGroups: [witgate.dev]
    resources: [violationbaselines]
    verbs: [create, update, delete, deletecollection]
  {{- if .Values.registries }}
  # To store what it pulls.
  - apiGroups: [witgate.dev]
    resources: [wasmmodulechunks, clusterwasmmodulechunks]
    verbs: [create, patch]
  {{- end }}
  - apiGroups: [""]
    resources: [namespaces, serviceaccounts]
    verbs: [get, list, watch]
  # To record whether a required template's objects have been in place.
  - apiGroups: [""]
    resources: [namespaces/status]
    verbs: [patch]
  # Lookups and generated objects use the rights of a policy's or template's ServiceAccount, never the controller's.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [impersonate]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # To refuse calls from Pods, and to check the tokens of those who scrape metrics.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # The chart keeps each recommended policy in a role, which also lets the controller write it.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    verbs: [list, watch]
  # To learn of new kinds.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [wasmtemplates.witgate.dev, clusterwasmtemplates.witgate.dev]
    verbs: [get]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [get, list, watch]
  # Without `create`, a configuration that was deleted to switch enforcement off stays deleted.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    resourceNames: [witgate, witgate-guard, witgate-decisions]
    verbs: [patch]
---
{{ include "witgate.binding" (list . "witgate" "witgate") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [witgate-tls]
    verbs: [list, watch{{ if not .Values.certificates.certManager.enabled }}, update{{ end }}]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [witgate-inventory-key]
    verbs: [get, list, watch]
  # Events name it by its UID.
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [witgate]
    verbs: [get]
  # RBAC cannot confine `create` to names.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [witgate.dev]
    resources: [objectinventories]
    verbs: [create, patch, delete]
  - apiGroups: [witgate.dev]
    resources: [keyreservations]
    verbs: [create, update, delete]
  # For `helm test`, which has the API server call the webhook about a dry run. No policy is enforced in this namespace.
  - apiGroups: [witgate.dev]
    resources: [wasmpolicies]
    verbs: [create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: witgate}
subjects:
  - {kind: ServiceAccount, name: witgate, namespace: {{ .Release.Namespace | quote }}}
