{{- /*
The entries that enforce policies. The controller fills in caBundle, path, rules, the match condition for wildcards and
the tenants' namespaceSelector. Leaving those out here is what keeps Helm and GitOps tools from fighting over them.
*/}}
{{- if .Values.webhook.enabled }}
{{- range $verb, $kind := dict "validate" "ValidatingWebhookConfiguration" "mutate" "MutatingWebhookConfiguration" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "witgate.clusterMetadata" (list $ "witgate") | nindent 2 }}
  annotations:
    # AKS would otherwise rewrite each namespaceSelector, and fight Helm and the controller over them.
    admissions.enforcer/disabled: "true"
webhooks:
  {{- /* Mutating entries run in order: the cluster's come last, so that they see what tenants made of an object. */}}
  {{- range $owner := list "tenant" "cluster" }}
  {{- range $action := list "deny" "warn" }}
  - name: {{ $owner }}-{{ $action }}.{{ $verb }}.witgate.dev
    {{- include "witgate.webhook" $ | nindent 4 }}
    failurePolicy: {{ eq $action "deny" | ternary $.Values.webhook.failurePolicy "Ignore" }}
    {{- if eq $verb "mutate" }}
    reinvocationPolicy: {{ eq $owner "cluster" | ternary "IfNeeded" "Never" }}
    {{- end }}
    {{- if eq $owner "cluster" }}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ include "witgate.exemptNamespaces" $ }}
    {{- else }}
    # The controller skips these too. Here they also hold while no replica answers.
    matchConditions:
      - name: never-block-deletion
        expression: >-
          (oldObject == null || !has(oldObject.metadata.deletionTimestamp))
          && request.userInfo.username != 'system:serviceaccount:kube-system:namespace-controller'
    {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}
