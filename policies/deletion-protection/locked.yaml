# Covers every kind. Only the group platform may remove the label.
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata: {name: deletion-lock}
spec:
  source: {library: deletion-protection}
  match: {kinds: [{apiGroups: ["*"], kinds: ["*"]}]}
  parameters: {label: example.com/locked, allowedGroups: [platform], allowCascading: true}
