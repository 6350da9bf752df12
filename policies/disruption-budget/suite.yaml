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
        selector: {matchLabels: {app: web}, matchExpressions: [&tier {key: tier, operator: Exists}]}
        template: {metadata: {labels: {app: web, tier: front, track: canary}}}
    assertions:
    - rendered: 1
    - containing: &own
        apiVersion: policy/v1
        kind: PodDisruptionBudget
        metadata: &generated
          name: web-deployment
          namespace: a
          labels: {app.kubernetes.io/managed-by: witgate-disruption-budget, disruption-budget.witgate.dev/covers: web}
        spec:
          maxUnavailable: 25%
          unhealthyPodEvictionPolicy: AlwaysAllow
          selector:
            matchLabels: {app: web}
            matchExpressions:
            - *tier
            - {key: batch.kubernetes.io/job-name, operator: DoesNotExist}
            - {key: pod-template-generation, operator: DoesNotExist}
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
  - name: a budget that someone wrote for some of the Pods that the selector covers
    object: *web
    inventory: [{<<: *own, metadata: {name: part, namespace: a}, spec: {selector: {matchLabels: {app: web, tier: back}}}}]
    assertions: [{rendered: no}]
  - name: a canary is left to the broader budget of its main workload
    object:
      <<: *web
      metadata: {name: canary, namespace: a}
      spec: {<<: *spec, selector: {matchLabels: {app: web, tier: front, track: canary}}}
    inventory: [*own]
    assertions: [{rendered: no}]
  - name: of two workloads with one selector, the later by name gives way
    object: {<<: *web, kind: StatefulSet}
    inventory: [*own]
    assertions: [{rendered: no}]
  - name: and the earlier does not
    object: *web
    inventory: [{<<: *own, metadata: {<<: *generated, name: web-statefulset}}]
    assertions: [{rendered: 1}]
  - name: files that name no namespace
    object: {<<: *web, metadata: {name: web}}
    inventory: [{<<: *own, metadata: {name: mine}}]
    assertions: [{rendered: no}]
- name: a budget that would stop every drain
  library: disruption-budget
  parameters: {maxUnavailable: 0}
  invalid: true
- name: the same as a percentage
  library: disruption-budget
  parameters: {maxUnavailable: 0%}
  invalid: true
