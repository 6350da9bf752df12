apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmTemplate
metadata: {name: namespace-starter}
spec:
  source: {library: namespace-starter}
  forEach:
    labelSelector: {matchLabels: {tenant: "true"}}
  parameters:
    quota: {requests.cpu: 8, requests.memory: 16Gi, pods: 100}
