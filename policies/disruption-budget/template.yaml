# Lets the templates watch workloads and write budgets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: witgate-disruption-budget
  labels: {witgate.dev/aggregate-to-writer: "true"}
rules:
- {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get, list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmTemplate
metadata: {name: deployment-budgets}
spec:
  source: {library: disruption-budget}
  forEach: {apiVersion: apps/v1, kind: Deployment}
  parameters: {maxUnavailable: 25%}
---
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmTemplate
metadata: {name: statefulset-budgets}
spec:
  source: {library: disruption-budget}
  forEach: {apiVersion: apps/v1, kind: StatefulSet}
