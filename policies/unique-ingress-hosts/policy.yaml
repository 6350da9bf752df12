apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata: {name: unique-ingress-hosts}
spec:
  source: {library: unique-ingress-hosts}
  parameters: {shareWithinNamespace: false}
