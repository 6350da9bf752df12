{{- /* Apart from the entries that enforce policies, so that switching those off lets nobody borrow a right. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "witgate.webhookMetadata" (list . "witgate-guard") | nindent 2 }}
webhooks:
  - name: guard.witgate.dev
    {{- include "witgate.webhook" . | nindent 4 }}
    failurePolicy: Fail
    rules:
      - apiGroups: [witgate.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        scope: "*"
        resources:
          - wasmpolicies
          - wasmtemplates
          - wasmmodules
          - wasmmodulechunks
          - clusterwasmpolicies
          - clusterwasmtemplates
          - clusterwasmmodules
          - clusterwasmmodulechunks
          - policywaivers
      - apiGroups: [witgate.dev]
        apiVersions: ["*"]
        operations: [DELETE]
        scope: "*"
        resources: [wasmtemplates, clusterwasmtemplates]
    matchConditions:
      # `--cascade=orphan` leaves no trace, so a controller that missed it would delete the template's objects.
      - name: only-orphaning-needs-a-witness
        expression: >-
          request.operation != 'DELETE'
          || (has(request.options.propagationPolicy) && request.options.propagationPolicy == 'Orphan')
          || (has(request.options.orphanDependents) && request.options.orphanDependents == true)
      {{- include "witgate.neverBlockDeletion" . | nindent 6 }}
  # A Role in a namespace can grant writes to that Namespace, and so to the marks of required templates.
  - name: required.guard.witgate.dev
    {{- include "witgate.webhook" . | nindent 4 }}
    failurePolicy: Fail
    rules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        scope: "*"
        resources: [namespaces, namespaces/status, namespaces/finalize]
    matchConditions:
      - name: changes-a-mark-or-a-held-namespace
        expression: >-
          (object.?status.?conditions.orValue([]).filter(c, c.type.startsWith('required.witgate.dev/'))
            != oldObject.?status.?conditions.orValue([]).filter(c, c.type.startsWith('required.witgate.dev/'))
          || [object, oldObject].exists(n, n.metadata.?annotations.orValue({}).exists(k, k.startsWith('required.witgate.dev/')))
            && (object.metadata.?labels.orValue({}) != oldObject.metadata.?labels.orValue({})
              || object.metadata.?annotations.orValue({}) != oldObject.metadata.?annotations.orValue({})))
          && !authorizer.group('witgate.dev').resource('clusterwasmtemplates').subresource('status').check('patch').allowed()
  {{- if ne (include "witgate.ncoMode" .) "off" }}
  # The controller gives rules to the first while it owns namespace-configuration-operator's kinds, and to the second
  # while it only observes them.
  {{- range $name, $policy := dict "nco" "Fail" "nco-observed" "Ignore" }}
  - name: {{ $name }}.guard.witgate.dev
    {{- include "witgate.webhook" $ | nindent 4 }}
    failurePolicy: {{ $policy }}
    matchConditions:
      {{- include "witgate.neverBlockDeletion" $ | nindent 6 }}
  {{- end }}
  {{- end }}
  {{- if ne (include "witgate.gatekeeperMode" .) "off" }}
  # Fails open, as Gatekeeper's does: what is broken says so in its status, and its last good revision stays in force.
  - name: gatekeeper.guard.witgate.dev
    {{- include "witgate.webhook" . | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: {{- include "witgate.gatekeeperGroups" . | trim | nindent 10 }}
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        scope: "*"
        resources: ["*"]
  - name: ignore-label.guard.witgate.dev
    {{- include "witgate.webhook" . | nindent 4 }}
    failurePolicy: Fail
    rules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        scope: "*"
        # Each of these can change labels.
        resources: [namespaces, namespaces/status, namespaces/finalize]
    objectSelector:
      matchExpressions: [{key: admission.gatekeeper.sh/ignore, operator: Exists}]
    matchConditions:
      # With every replica down, only adding the label is refused.
      - name: adds-the-label
        expression: >-
          oldObject == null || !has(oldObject.metadata.labels)
          || !('admission.gatekeeper.sh/ignore' in oldObject.metadata.labels)
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "witgate.webhookMetadata" (list . "witgate-decisions") | nindent 2 }}
webhooks:
  - name: decisions.witgate.dev
    {{- include "witgate.webhook" . | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: [witgate.dev]
        apiVersions: ["*"]
        operations: [UPDATE]
        scope: "*"
        resources: [decisionqueries]
