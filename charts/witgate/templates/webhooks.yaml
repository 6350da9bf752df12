{{- /*
The entries that enforce policies. The controller fills in caBundle, path, rules, the match condition for wildcards and
the tenants' namespaceSelector. Leaving those out here is what keeps Helm and GitOps tools from fighting over them.
*/}}
{{- if .Values.webhook.enabled }}
{{- /* A selector takes only whole names, so each pattern becomes a test in CEL. */}}
{{- $names := list }}
{{- $patterns := list }}
{{- range include "witgate.exemptNamespaces" . | fromJsonArray }}
{{- if contains "*" . }}
{{- $test := hasPrefix "*" . | ternary (hasSuffix "*" . | ternary "contains" "endsWith") "startsWith" }}
{{- $patterns = append $patterns (printf "name.%s('%s')" $test (trimAll "*" .)) }}
{{- else }}
{{- $names = append $names . }}
{{- end }}
{{- end }}
{{- range $verb, $kind := dict "validate" "ValidatingWebhookConfiguration" "mutate" "MutatingWebhookConfiguration" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "witgate.webhookMetadata" (list $ "witgate") | nindent 2 }}
webhooks:
  {{- /* Mutating entries run in order: the cluster's come last, so that they see what tenants made of an object. */}}
  {{- $entries := list "tenant-deny" "tenant-warn" "cluster-deny" "cluster-warn" "tenant-rollout" "cluster-rollout" }}
  {{- if eq $verb "mutate" }}
  {{- $entries = list "tenant-deny" "tenant-rollout" "tenant-warn" "cluster-deny" "cluster-rollout" "cluster-warn" }}
  {{- end }}
  {{- range $entry := $entries }}
  {{- $owner := splitList "-" $entry | first }}
  {{- $action := splitList "-" $entry | last }}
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
          values: {{ toJson $names }}
    {{- if or $patterns (eq $verb "validate") }}
    matchConditions:
    {{- end }}
    {{- if eq $verb "validate" }}
      # Helm 3 deletes the replicas first, then the chart's roles, and the webhooks last.
      - name: never-block-uninstall
        expression: >-
          request.operation != 'DELETE' || request.resource.group != 'rbac.authorization.k8s.io'
          || !(request.resource.resource in ['clusterroles', 'clusterrolebindings'])
          || !oldObject.metadata.name.startsWith('witgate')
          || oldObject.metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'witgate'
    {{- end }}
    {{- with $patterns }}
      # As under the selector, a Namespace counts as being in itself.
      - name: exempt-namespaces
        expression: >-
          ![request.resource.group == '' && request.resource.resource == 'namespaces'
          ? (has(request.name) ? request.name : '') : (has(request.namespace) ? request.namespace : '')]
          .exists(name, {{ join " || " . }})
    {{- end }}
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
