apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: a key
  policy: policy.yaml
  cases:
  - name: every image of a Pod is pinned
    inventory: &registry
    - &signed
      apiVersion: fixtures.witgate.dev/v1
      kind: Image
      metadata: {name: "registry.example.com/app:1@sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"}
      signatures:
      - publicKey: |
          -----BEGIN PUBLIC KEY-----
          MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEzT6SbZeF2Yso5yklsRhMYU3is85h
          RQ2Nc79ZrZdwaYgJG2w2du3IeYLf1XLtZWO6TvvVacjZSh03fpAFag0A+Q==
          -----END PUBLIC KEY-----
    - <<: *signed
      metadata: {name: "busybox:latest@sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}
    - <<: *signed
      metadata: {name: "registry.example.com/app:unsigned@sha256:cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc"}
      signatures: []
    - <<: *signed
      metadata: {name: "registry.example.com/app:foreign@sha256:dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd"}
      signatures: [{publicKey: another key}]
    - <<: *signed
      metadata: {name: "down.example.com/app:1@sha256:eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee"}
      error: the registry does not answer
    object: &pod
      apiVersion: v1
      kind: Pod
      metadata: {name: web}
      spec: &spec
        containers: [{name: app, image: "registry.example.com/app:1"}]
        initContainers: [{name: setup, image: "registry.example.com/app@sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"}]
        ephemeralContainers: [{name: debug, image: busybox}]
        volumes: [{name: model, image: {reference: "registry.example.com/app:1"}}]
    assertions:
    - violations: no
    - mutated:
        spec:
          containers: [{image: &pinned "registry.example.com/app:1@sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"}]
          initContainers: [{image: "registry.example.com/app@sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"}]
          ephemeralContainers: [{image: "busybox@sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"}]
          volumes: [{image: {reference: *pinned}}]
  - name: a workload is checked and left as it is
    inventory: *registry
    object: &set {apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: web}, spec: {template: {spec: *spec}}}
    assertions: [{violations: no}, {patch: no}]
  - name: no signature, another key, and a signed tag before an unsigned digest
    inventory: *registry
    object: &refused
      <<: *pod
      spec: &unsigned
        containers:
        - {name: a, image: "registry.example.com/app:unsigned"}
        - {name: b, image: "registry.example.com/app:foreign"}
        - {name: c, image: "registry.example.com/app:1@sha256:cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc"}
        - {name: d, image: "registry.example.com/App"}
    assertions:
    - {violations: 3, message: is not signed by an accepted key}
    - {violations: 1, message: "^container d: .* is not a valid reference"}
    - {patch: no}
  - name: the same in a workload
    inventory: *registry
    object: {<<: *set, spec: {template: {spec: *unsigned}}}
    assertions: [{violations: 4}]
  - name: a registry that does not answer
    inventory: *registry
    object: {<<: *pod, spec: {containers: [{name: app, image: "down.example.com/app:1"}]}}
    assertions:
    - {message: could not look up the signatures of down.example.com/app:1}
    - {violations: no, message: not signed}
  - name: an update that changes no image asks nothing
    object: &update
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: {operation: UPDATE, oldObject: *refused, object: {<<: *refused, metadata: {name: web, labels: {a: b}}}}
    assertions: [{violations: no}, {patch: no}]
  - name: an update is checked for the image that it changes
    inventory: *registry
    object:
      <<: *update
      request:
        operation: UPDATE
        kind: {group: "", version: v1, kind: Pod}
        oldObject: *refused
        object:
          <<: *pod
          spec: {containers: [{name: a, image: "registry.example.com/app:unsigned"}, {name: b, image: "registry.example.com/app:1"}]}
    assertions:
    - violations: no
    - patch: [{op: replace, path: /spec/containers/1/image, value: *pinned}]
- name: an identity and an attestation
  policy: keyless.yaml
  cases:
  - name: both, beside images that no pattern chooses
    inventory:
    - <<: *signed
      signatures:
      - &release
        issuer: https://token.actions.githubusercontent.com
        subject: https://github.com/example/app/.github/workflows/release.yaml@refs/tags/v1
      attestations: [{<<: *release, predicateType: &provenance "https://slsa.dev/provenance/v1"}]
    object: &app
      <<: *pod
      spec:
        containers:
        - {name: app, image: "registry.example.com/app:1"}
        - {name: proxy, image: "registry.example.com/vendor-a/proxy:1"}
        - {name: shell, image: busybox}
    assertions:
    - violations: no
    - patch: [{op: replace, path: /spec/containers/0/image, value: *pinned}]
  - name: another issuer, and another subject
    inventory:
    - <<: *signed
      signatures:
      - {<<: *release, issuer: "https://issuer.example.com"}
      - &branch {<<: *release, subject: "https://github.com/example/app/.github/workflows/release.yaml@refs/heads/main"}
    object: *app
    assertions: [{violations: 1, message: "is not signed .*; it is signed by .*@refs/heads/main"}]
  - name: an attestation is no signature
    inventory: [{<<: *signed, signatures: [], attestations: [{<<: *release, predicateType: *provenance}]}]
    object: *app
    assertions: [{violations: 1, message: is not signed}]
  - name: an attestation by another, and one of another type
    inventory:
    - <<: *signed
      signatures: [*release]
      attestations: [{<<: *branch, predicateType: *provenance}, {<<: *release, predicateType: "https://spdx.dev/Document"}]
    object: *app
    assertions: [{violations: 1, message: "has no attestation of the type https://slsa.dev/provenance/v1"}, {patch: no}]
- {name: no signer, library: signed-images, parameters: {publicKeys: [], identities: []}, invalid: true}
- {name: a file's name for a key, library: signed-images, parameters: {publicKeys: [cosign.pub]}, invalid: true}
- {name: any subject, library: signed-images, parameters: {identities: [{issuer: a, subject: "*"}]}, invalid: true}
- name: a pattern with a tag, which would choose nothing
  library: signed-images
  parameters: {identities: [*release], images: ["registry.example.com/app:*"]}
  invalid: true
