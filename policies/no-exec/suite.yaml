apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: no-exec
  policy: policy.yaml
  cases:
  - name: exec
    object: &exec
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request: &connect
        operation: CONNECT
        kind: {group: "", version: v1, kind: PodExecOptions}
        resource: {group: "", version: v1, resource: pods}
        subResource: exec
        namespace: default
        name: web
        userInfo: {username: developer, groups: [developers]}
        object: {apiVersion: v1, kind: PodExecOptions, command: [sh]}
    assertions: [{violations: 1}, {message: ^developer may not run a command in the Pod web$}]
  - name: attach
    object:
      <<: *exec
      request:
        <<: *connect
        kind: {group: "", version: v1, kind: PodAttachOptions}
        subResource: attach
        object: {apiVersion: v1, kind: PodAttachOptions}
    assertions: [{violations: 1, message: may not attach}]
  - name: an allowed group
    object:
      <<: *exec
      request: {<<: *connect, userInfo: {username: on-call, groups: [developers, sre]}}
    assertions: [{violations: no}]
  - name: port-forward
    object: &forward
      <<: *exec
      request: &forwarding
        <<: *connect
        kind: {group: "", version: v1, kind: PodPortForwardOptions}
        subResource: portforward
        object: {apiVersion: v1, kind: PodPortForwardOptions}
    assertions: [{violations: no}]
  - name: an ephemeral container
    object:
      <<: *exec
      request: &debug
        <<: *connect
        operation: UPDATE
        kind: {group: "", version: v1, kind: Pod}
        subResource: ephemeralcontainers
        oldObject: &pod {apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {containers: [{name: app, image: app}]}}
        object: &debugged
          <<: *pod
          spec: {containers: [{name: app, image: app}], ephemeralContainers: [{name: shell, image: busybox}]}
    assertions: [{violations: 1, message: may not add an ephemeral container}]
  - name: a Pod that was debugged can be updated
    object:
      <<: *exec
      request: {<<: *debug, subResource: "", oldObject: *debugged}
    assertions: [{violations: no}]
- name: only port-forward
  library: no-exec
  parameters: {deny: [port-forward], allowedUsers: [on-call]}
  cases:
  - name: port-forward
    object: *forward
    assertions: [{violations: 1, message: may not forward a port}]
  - name: an allowed user
    object:
      <<: *exec
      request: {<<: *forwarding, userInfo: {username: on-call}}
    assertions: [{violations: no}]
  - name: exec
    object: *exec
    assertions: [{violations: no}]
- name: an unknown kind of access
  library: no-exec
  parameters: {deny: [logs]}
  invalid: true
