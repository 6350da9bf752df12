{{- /*
At the first install, Helm knows no ClusterWasmPolicy and the guard admits none. So each policy travels in a ClusterRole,
from which the controller writes it. The role owns the policy, and Kubernetes deletes the two together.
*/}}
{{- $recommended := .Values.recommended | default dict }}
{{- range $key, $entry := $recommended.policies }}
{{- if and $recommended.enabled (kindIs "map" $entry) (dig "enabled" true ($entry | default dict)) }}
{{- $name := print "recommended-" $key }}
{{- $spec := omit $entry "enabled" "library" | deepCopy }}
{{- $_ := set $spec "source" (dict "library" ($entry.library | default $key)) }}
{{- /* The webhooks leave these out already. This makes audit and `witgate test` agree. */}}
{{- $match := $spec.match | default dict }}
{{- $exempt := include "witgate.exemptNamespaces" $ | fromJsonArray }}
{{- $_ = set $match "excludedNamespaces" (concat ($match.excludedNamespaces | default list) $exempt | uniq) }}
{{- $_ = set $spec "match" $match }}
---
{{- if $recommended.asPolicies }}
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata:
  name: {{ $name }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- else }}
{{- $role := print "witgate-" $name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list $ $role) | nindent 2 }}
    witgate.dev/recommended: "true"
  annotations:
    witgate.dev/policy-spec: {{ toJson $spec | toJson }}
rules:
  - apiGroups: [witgate.dev]
    resources: [clusterwasmpolicies]
    resourceNames: [{{ $name }}]
    verbs: [create, patch]
---
{{ include "witgate.binding" (list $ $role "witgate") }}
{{- end }}
{{- end }}
{{- end }}
