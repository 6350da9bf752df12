{{- /* Apart from the entries that enforce policies, so that switching those off lets nobody borrow a right. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-guard") | nindent 2 }}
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
      # Removing a finalizer must work with every replica down.
      - name: never-block-deletion
        expression: >-
          request.operation != 'UPDATE' || !has(oldObject.metadata.deletionTimestamp)
          || object.metadata.generation != oldObject.metadata.generation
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
  {{- include "witgate.clusterMetadata" (list . "witgate-decisions") | nindent 2 }}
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
