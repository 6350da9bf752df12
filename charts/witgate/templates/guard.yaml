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
    matchConditions:
      # Removing a finalizer must work with every replica down.
      - name: never-block-deletion
        expression: >-
          request.operation == 'CREATE' || !has(oldObject.metadata.deletionTimestamp)
          || object.metadata.generation != oldObject.metadata.generation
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
