apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: resource-bounds
  policy: policy.yaml
  cases:
  - name: at the bounds, in other units
    object: &pod
      apiVersion: v1
      kind: Pod
      metadata: {name: web}
      spec:
        containers:
        - {name: large, resources: {requests: {cpu: 2000m, memory: 1024Mi}, limits: {memory: 4294967296}}}
        - {name: small, resources: {requests: {cpu: 0.01, memory: 16384Ki}, limits: {memory: 0.0625Gi}}}
    assertions: [{violations: no}]
  - name: just past them
    object:
      <<: *pod
      spec:
        containers:
        - {name: large, resources: {requests: {cpu: 2001m, memory: 1Gi}, limits: {memory: 4294967297}}}
        initContainers:
        - {name: small, resources: {requests: {cpu: 9m, memory: 16M}, limits: {memory: 16M}}}
    assertions:
    - violations: 5
    - message: '^container large: the cpu request of 2001m is above the maximum of 2$'
    - message: '^container large: the memory limit of 4294967297 is above the maximum of 4Gi$'
    - message: '^container large: the memory limit of 4294967297 is more than 4 times the request of 1Gi$'
    - message: '^container small: the cpu request of 9m is below the minimum of 10m$'
    - message: '^container small: the memory request of 16M is below the minimum of 16Mi$'
  - name: a limit stands in for a request, as it will in the Pods
    object:
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: web}
      spec: {template: {spec: {containers: [{name: app, resources: {limits: {cpu: 3, memory: 1Gi}}}]}}}
    assertions: [{violations: 1}, {message: the cpu request of 3 is above}]
  - name: init containers take turns
    object:
      <<: *pod
      spec:
        initContainers:
        - {name: first, resources: &two {limits: {cpu: 2, memory: 1Gi}}}
        - {name: second, resources: *two}
        containers: &pair [{name: a, resources: *two}, {name: b, resources: *two}]
    assertions: [{violations: no}]
  - name: a sidecar runs beside the containers
    object: {<<: *pod, spec: {initContainers: [{name: proxy, restartPolicy: Always, resources: *two}], containers: *pair}}
    assertions: [{violations: 1}, {message: "^the Pod's cpu request of 6 is above the maximum of 4$"}]
  - name: and beside later init containers
    object:
      <<: *pod
      spec:
        initContainers:
        - {name: proxy, restartPolicy: Always, resources: *two}
        - {name: logs, restartPolicy: Always, resources: {limits: {cpu: 1, memory: 1Gi}}}
        - {name: setup, resources: *two}
        containers: [{name: app, resources: {limits: {cpu: 10m, memory: 1Gi}}}]
    assertions: [{violations: 1}, {message: "cpu request of 5 "}]
  - name: containers share the Pod's own resources
    object: {<<: *pod, spec: {resources: {limits: {cpu: 1, memory: 8Gi}}, containers: [{name: app}]}}
    assertions: [{violations: 1}, {message: '^container app: the memory limit of 8Gi is above'}]
  - name: a resize
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        operation: UPDATE
        subResource: resize
        kind: {group: "", version: v1, kind: Pod}
        oldObject: *pod
        object: {<<: *pod, spec: {containers: [{name: large, resources: {limits: {cpu: 1, memory: 1e40}}}]}}
    assertions: [{violations: 1, message: memory limit .* is above the maximum of 4Gi}]
- name: the defaults
  library: resource-bounds
  cases:
  - name: zero is no request and no limit
    object: &unset {<<: *pod, spec: {containers: [{name: app, resources: {requests: {cpu: 0}, limits: {cpu: 1, memory: "0"}}}]}}
    assertions: [{violations: 3}, {violations: 3, message: '(cpu request|memory request|memory limit) is not set$'}]
- name: optional amounts and whole Pods
  library: resource-bounds
  parameters:
    requests: {}
    limits: {example.com/gpu: {max: 1, optional: true}}
    maxLimitRatio: {cpu: 1.5}
    maxPodLimits: {memory: 1.5Gi}
  cases:
  - name: one container without a limit leaves the Pod without one
    object: *unset
    assertions: [{violations: 2}, {message: "^the Pod's memory limit is not set$"}, {message: must both be set}]
  - name: limits add up
    object:
      <<: *pod
      spec:
        containers:
        - {name: a, resources: {requests: {cpu: 100m}, limits: {cpu: 150m, memory: 1Gi}}}
        - {name: b, resources: {requests: {cpu: 100m}, limits: {cpu: 151m, memory: 513Mi, example.com/gpu: 2}}}
    assertions:
    - violations: 3
    - message: "^the Pod's memory limit of 1537Mi is above the maximum of 1536Mi$"
    - message: '^container b: the cpu limit of 151m is more than 1.5 times the request of 100m$'
    - message: '^container b: the example.com/gpu limit of 2 '
- name: a bound that is no quantity
  library: resource-bounds
  parameters: {limits: {memory: {max: 4GB}}}
  invalid: true
