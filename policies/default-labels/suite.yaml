apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: default-labels
  policy: policy.yaml
  cases:
  - name: a missing label is added
    object: {apiVersion: apps/v1, kind: Deployment, metadata: {name: web, labels: {app: web}}}
    assertions:
    - violations: no
    - patch: [{op: add, path: /metadata/labels/environment, value: development}]
  - name: an object without labels gets them
    object: {apiVersion: v1, kind: Pod, metadata: {name: web}}
    assertions: [{mutated: {metadata: {labels: {environment: development}}}}]
  - name: a label that is set keeps its value
    object: {apiVersion: v1, kind: Pod, metadata: {name: web, labels: {environment: production}}}
    assertions: [{patch: no}]
  - name: an update that removes the label gets it back
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: &update
        operation: UPDATE
        kind: {group: apps, version: v1, kind: ReplicaSet}
        object: &set {apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: web}, spec: {replicas: 0}}
        oldObject: {<<: *set, metadata: {name: web, labels: {environment: production}}}
    assertions: [{mutated: {metadata: {labels: {environment: development}}}}]
  - name: an older workload is scaled without a new label
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: {<<: *update, oldObject: {<<: *set, spec: {replicas: 3}}}
    assertions: [{patch: no}]
- name: a value that no label may have
  library: default-labels
  parameters: {labels: {owner: two words}}
  invalid: true
- name: a key that no label may have
  library: default-labels
  parameters: {labels: {a/b/c: shop}}
  invalid: true
