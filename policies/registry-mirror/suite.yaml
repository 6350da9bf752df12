apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: registry-mirror
  policy: policy.yaml
  cases:
  - name: every place that names an image
    object: &pod
      apiVersion: v1
      kind: Pod
      metadata: {name: web}
      spec: &spec
        containers: [{name: app, image: "nginx:1.27"}, {name: proxy, image: "quay.io/team/proxy:2"}]
        initContainers: [{name: setup, image: "ghcr.io/team/setup:1"}]
        volumes: [{name: scratch, emptyDir: {}}, {name: model, image: {reference: team/model}}]
    assertions:
    - violations: no
    - mutated:
        spec:
          containers: [{image: "registry.example.com/hub/library/nginx:1.27"}, {image: "quay.io/team/proxy:2"}]
          initContainers: [{image: "registry.example.com/github/team/setup:1"}]
          volumes: [{name: scratch}, {image: {reference: registry.example.com/hub/team/model}}]
  - name: an image that is never pulled
    object: {<<: *pod, spec: {containers: [{name: app, image: "nginx:1.27", imagePullPolicy: Never}]}}
    assertions: [{patch: no}]
  - name: a static Pod
    object: {<<: *pod, metadata: {name: web, annotations: {kubernetes.io/config.mirror: "1"}}}
    assertions: [{patch: no}]
  - name: a workload
    object: {apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {template: {spec: *spec}}}
    assertions: [{patch: no}]
  - name: an older Pod is not restarted by an update
    object: &review
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: &update
        operation: UPDATE
        kind: {group: "", version: v1, kind: Pod}
        oldObject: *pod
        object: {<<: *pod, metadata: {name: web, labels: {a: b}}}
    assertions: [{patch: no}]
  - name: only the new ephemeral container of an older Pod
    object:
      <<: *review
      request:
        <<: *update
        subResource: ephemeralcontainers
        oldObject: {<<: *pod, spec: {<<: *spec, ephemeralContainers: [{name: first, image: busybox}]}}
        object:
          <<: *pod
          spec: {<<: *spec, ephemeralContainers: [{name: first, image: busybox}, {name: second, image: busybox}]}
    assertions:
    - patch: [{op: replace, path: /spec/ephemeralContainers/1/image, value: registry.example.com/hub/library/busybox}]
- name: a URL for a mirror
  library: registry-mirror
  parameters: {mirrors: {docker.io: "https://registry.example.com"}}
  invalid: true
- name: a wildcard for a registry
  library: registry-mirror
  parameters: {mirrors: {"*.example.com": registry.example.com}}
  invalid: true
