apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: default-requests
  policy: policy.yaml
  cases:
  - name: containers and init containers
    object: &pod
      apiVersion: v1
      kind: Pod
      metadata: {name: web}
      spec: &spec
        containers: [{name: app, image: app}]
        initContainers: [{name: setup, image: setup, resources: {requests: {cpu: "0"}}}]
    assertions:
    - violations: no
    - mutated:
        spec:
          containers: [{resources: {requests: {cpu: 50m, memory: 64Mi}}}]
          initContainers: [{resources: {requests: {cpu: "0", memory: 64Mi}}}]
  - name: a limit below the default
    object: {<<: *pod, spec: {containers: [{name: app, image: app, resources: {limits: {cpu: 10m, memory: 16Mi}}}]}}
    assertions: [{patch: no}]
  - name: resources of the whole Pod
    object: {<<: *pod, spec: {<<: *spec, resources: {requests: {cpu: 10m}, limits: {memory: 16Mi}}}}
    assertions: [{patch: no}]
  - name: a static Pod
    object: {<<: *pod, metadata: {name: web, annotations: {kubernetes.io/config.mirror: "1"}}}
    assertions: [{patch: no}]
  - name: a workload
    object: {apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {template: {spec: *spec}}}
    assertions: [{patch: no}]
  - name: an update of an older Pod
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: {operation: UPDATE, kind: {group: "", version: v1, kind: Pod}, oldObject: *pod, object: *pod}
    assertions: [{patch: no}]
- name: the defaults
  library: default-requests
  cases:
  - name: cpu and memory
    object: {<<: *pod, spec: {containers: [{name: app, image: app}]}}
    assertions: [{mutated: {spec: {containers: [{resources: {requests: {cpu: 100m, memory: 128Mi}}}]}}}]
- name: a resource that needs a limit
  library: default-requests
  parameters: {requests: {example.com/gpu: 1}}
  invalid: true
