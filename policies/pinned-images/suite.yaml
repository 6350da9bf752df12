apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: pinned-images
  policy: policy.yaml
  cases:
  - name: a tag and a digest
    object: &pod
      apiVersion: v1
      kind: Pod
      metadata: {name: web}
      spec:
        containers:
        - {name: app, image: "registry.example.com:5000/app:1.4"}
        - {name: proxy, image: "proxy@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"}
    assertions: [{violations: no}]
  - name: every place that names an image
    object: &loose
      <<: *pod
      spec: &spec
        containers: [{name: app, image: "registry.example.com:5000/app"}]
        initContainers: [{name: setup, image: "registry.example.com/setup:latest"}]
        ephemeralContainers: [{name: debug, image: busybox}]
        volumes: [{name: model, image: {reference: registry.example.com.other.test/model}}, {name: scratch, emptyDir: {}}]
    assertions:
    - {violations: 4, message: is not pinned}
    - {violations: 1, message: '^volume model: '}
  - name: a workload
    object: &set {apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: web}, spec: {replicas: 3, template: {spec: *spec}}}
    assertions: [{violations: 4}]
  - name: an older workload can be scaled down
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        operation: UPDATE
        kind: {group: apps, version: v1, kind: ReplicaSet}
        oldObject: *set
        object: {<<: *set, spec: {replicas: 0, template: {spec: *spec}}}
    assertions: [{violations: no}]
  - name: an update brings in an image
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        operation: UPDATE
        kind: {group: "", version: v1, kind: Pod}
        oldObject: *pod
        object: *loose
    assertions: [{violations: 4}]
  - name: debugging an older Pod is judged on the debugger's image
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: &debug
        operation: UPDATE
        subResource: ephemeralcontainers
        kind: {group: "", version: v1, kind: Pod}
        oldObject: {<<: *pod, spec: {<<: *spec, ephemeralContainers: []}}
        object: *loose
    assertions: [{violations: 1}, {message: '^container debug: '}]
  - name: an older Pod can be resized
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        <<: *debug
        subResource: resize
        oldObject: {<<: *pod, spec: {containers: [{name: app, image: app}]}}
        object: {<<: *pod, spec: {containers: [{name: app, image: app, resources: {limits: {cpu: 1}}}]}}
    assertions: [{violations: no}]
- name: allowed-registries
  policy: allowed-registries.yaml
  cases:
  - name: another port and a look-alike are other hosts, and busybox is in docker.io/library
    object: *loose
    assertions:
    - violations: 2
    - message: '^container app: .* is not from an allowed registry \(registry.example.com, docker.io/library\)$'
    - message: '^volume model: .* is not from an allowed registry'
- name: digests
  library: pinned-images
  parameters: {requireDigest: true}
  cases:
  - name: a tag is not enough
    object: *pod
    assertions: [{violations: 1}, {message: '^container app: .* is not pinned to a digest$'}]
- name: a URL for a registry
  library: pinned-images
  parameters: {registries: ["https://registry.example.com"]}
  invalid: true
- name: a wildcard for a registry
  library: pinned-images
  parameters: {registries: ["*.example.com"]}
  invalid: true
