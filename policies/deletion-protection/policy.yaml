apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata: {name: deletion-protection}
spec:
  source: {library: deletion-protection}
