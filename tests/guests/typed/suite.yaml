apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: typed
  module: typed.wasm
  cases:
  - name: fields that Kubernetes' types lack or spell differently stay as they are
    object:
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: web, namespace: a}
      spec:
        template:
          metadata: {creationTimestamp: null}
          spec:
            future: {kept: true}
            containers:
            - name: app
              future: 1
              resources: {requests: {cpu: 0.5}}
              securityContext: {future: 2}
    inventory: [{apiVersion: v1, kind: ConfigMap, metadata: {name: proxy, namespace: a}, data: {image: "proxy:1"}}]
    assertions:
    - violations: no
    - patch:
      - op: add
        path: /spec/template/spec/containers/0
        value: {name: proxy, image: "proxy:1", securityContext: {allowPrivilegeEscalation: false}}
      - {op: add, path: /spec/template/spec/containers/1/securityContext/allowPrivilegeEscalation, value: false}
  - name: a typed field decides
    object: {apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {hostNetwork: true, containers: [{name: app}]}}
    assertions: [{violations: 1, message: "^a proxy cannot run on the host's network$"}]
