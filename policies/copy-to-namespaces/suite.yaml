apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: copy-to-namespaces
  policy: template.yaml
  cases:
  - name: a tenant's namespace
    object: &tenant {apiVersion: v1, kind: Namespace, metadata: {name: team-a, labels: {tenant: "true"}}}
    inventory:
    - &secret
      apiVersion: v1
      kind: Secret
      metadata: {name: regcred, namespace: platform}
      type: kubernetes.io/dockerconfigjson
      data: {.dockerconfigjson: e30=}
    assertions:
    - rendered: 1
    - containing:
        metadata: {name: regcred, namespace: team-a, annotations: {witgate.dev/copy-of: platform/regcred}}
        type: kubernetes.io/dockerconfigjson
        data: {.dockerconfigjson: e30=}
  - name: the original's own namespace
    object: &platform {apiVersion: v1, kind: Namespace, metadata: {name: platform, labels: {tenant: "true"}}}
    inventory: [*secret]
    assertions: [{rendered: no}, {violations: no}]
  - name: an original that is a copy
    object: *platform
    inventory: [{<<: *secret, metadata: {name: regcred, namespace: platform, annotations: {witgate.dev/copy-of: a/b}}}]
    assertions: [{message: is itself a copy}]
  - name: no original
    object: *tenant
    assertions: [{message: the Secret platform/regcred does not exist}]
  - name: a ServiceAccount's token
    object: *tenant
    inventory: [{<<: *secret, type: kubernetes.io/service-account-token}]
    assertions: [{message: is never copied}]
- name: some keys of a ConfigMap
  library: copy-to-namespaces
  parameters: {kind: ConfigMap, namespace: platform, name: trust, copyName: ca, keys: [ca.pem, ca.der]}
  cases:
  - name: under another name, beside the original too
    object: *platform
    inventory:
    - &trust
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: trust, namespace: platform}
      data: {ca.pem: "{{ text }}", other: left out}
      binaryData: {ca.der: AA==}
    assertions:
    - containing: {kind: ConfigMap, metadata: {name: ca}, data: {ca.pem: "{{ text }}"}, binaryData: {ca.der: AA==}}
  - name: a key is missing
    object: *tenant
    inventory: [{<<: *trust, binaryData: {}}]
    assertions: [{message: has no key ca.der}]
- name: another kind
  library: copy-to-namespaces
  parameters: {kind: Pod, namespace: platform, name: web}
  invalid: true
