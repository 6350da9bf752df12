apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmTemplate
metadata: {name: copy-regcred}
spec:
  source: {library: copy-to-namespaces}
  forEach:
    labelSelector: {matchLabels: {tenant: "true"}}
  parameters: {kind: Secret, namespace: platform, name: regcred}
