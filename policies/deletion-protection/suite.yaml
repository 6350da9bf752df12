apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: deletion-protection
  policy: policy.yaml
  cases:
  - name: a protected object
    object: &review
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: &delete
        operation: DELETE
        kind: {group: "", version: v1, kind: Secret}
        namespace: default
        userInfo: {username: developer}
        oldObject: &secret
          apiVersion: v1
          kind: Secret
          metadata: &marked {name: keys, labels: {witgate.dev/protected: "true", example.com/locked: ""}}
    assertions:
    - violations: 1
    - message: ^the Secret keys is protected; to delete it, first remove its label witgate.dev/protected$
  - name: a label that is false
    object:
      <<: *review
      request:
        <<: *delete
        oldObject: &released
          <<: *secret
          metadata: {name: keys, labels: {witgate.dev/protected: "false", example.com/locked: "false"}}
    assertions: [{violations: no}]
  - name: its namespace is deleted
    object: &cascade
      <<: *review
      request: {<<: *delete, userInfo: {username: "system:serviceaccount:kube-system:namespace-controller"}}
    assertions: [{violations: 1}]
  - name: a deletion that has begun can finish
    object:
      <<: *review
      request: {<<: *delete, oldObject: {<<: *secret, metadata: {<<: *marked, deletionTimestamp: "2030-01-01T00:00:00Z"}}}
    assertions: [{violations: no}]
  - name: anyone may remove the label
    object: &removal
      <<: *review
      request: &remove {<<: *delete, operation: UPDATE, object: {<<: *secret, metadata: {name: keys}}}
    assertions: [{violations: no}]
- name: locked
  policy: locked.yaml
  cases:
  - name: removing the label
    object: *removal
    assertions: [{violations: 1, message: ^developer may not remove the label example.com/locked from the Secret keys$}]
  - name: setting it to false
    object: {<<: *review, request: {<<: *remove, object: *released}}
    assertions: [{violations: 1}]
  - name: an allowed group removes it
    object: {<<: *review, request: {<<: *remove, userInfo: {username: operator, groups: [platform]}}}
    assertions: [{violations: no}]
  - name: another update
    object: {<<: *review, request: {<<: *remove, object: {<<: *secret, type: Opaque}}}
    assertions: [{violations: no}]
  - name: its namespace is deleted
    object: *cascade
    assertions: [{violations: no}]
  - name: a Pod on its own
    object:
      <<: *review
      request: &pod
        <<: *delete
        kind: {group: "", version: v1, kind: Pod}
        oldObject: {apiVersion: v1, kind: Pod, metadata: *marked}
    assertions: [{violations: 1}]
  - name: a Pod that has its workload's labels
    object:
      <<: *review
      request:
        <<: *pod
        oldObject:
          apiVersion: v1
          kind: Pod
          metadata: {<<: *marked, ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web, controller: true}]}
    assertions: [{violations: no}]
- name: a key that no label may have
  library: deletion-protection
  parameters: {label: two words}
  invalid: true
