apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: disruption-budget
  policy: template.yaml
  cases:
  - name: a Deployment
    object: &web
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: web, namespace: a}
      spec: &spec
        replicas: 2
        selector: &selector {matchLabels: {app: web}, matchExpressions: [{key: tier, operator: Exists}]}
        template: {metadata: {labels: {app: web, tier: front}}}
    assertions:
    - rendered: 1
    - containing: &own
        apiVersion: policy/v1
        kind: PodDisruptionBudget
        metadata: {name: web-deployment, namespace: a, labels: {app.kubernetes.io/managed-by: witgate-disruption-budget}}
        spec: {maxUnavailable: 25%, selector: *selector, unhealthyPodEvictionPolicy: AlwaysAllow}
  - name: a StatefulSet of the same name
    object: {<<: *web, kind: StatefulSet}
    assertions: [{rendered: 1}, {containing: {metadata: {name: web-statefulset}, spec: {maxUnavailable: 1}}}]
  - name: a single replica
    object: {<<: *web, spec: {<<: *spec, replicas: null}}
    assertions: [{rendered: no}]
  - name: its own budget, and those that cover other Pods
    object: *web
    inventory:
    - *own
    - {<<: *own, metadata: {name: none, namespace: a}, spec: {}}
    - {<<: *own, metadata: {name: db, namespace: a}, spec: {selector: {matchLabels: {app: db}}}}
    - {<<: *own, metadata: {name: back, namespace: a}, spec: {selector: {matchExpressions: [{key: tier, operator: NotIn, values: [front]}]}}}
    - {<<: *own, metadata: {name: web, namespace: b}}
    assertions: [{rendered: 1}]
  - name: a budget that someone else wrote
    object: *web
    inventory:
    - <<: *own
      metadata: {name: mine, namespace: a}
      spec:
        selector:
          matchExpressions: [{key: app, operator: In, values: [web, db]}, {key: canary, operator: DoesNotExist}]
    assertions: [{rendered: no}]
  - name: a budget for the whole namespace
    object: *web
    inventory: [{<<: *own, metadata: {name: all, namespace: a}, spec: {selector: {}}}]
    assertions: [{rendered: no}]
- name: a budget that would stop every drain
  module: disruption-budget.wasm
  parameters: {maxUnavailable: 0}
  invalid: true
- name: the same as a percentage
  module: disruption-budget.wasm
  parameters: {maxUnavailable: 0%}
  invalid: true
